from mdsdi.pipeline.publish import tables

from mdsdi.pipeline.entry import run_stage

if __name__ == "__main__":
    run_stage(tables)
