from mdsdi.pipeline.entry import run_stage
from mdsdi.pipeline.publish import tables

if __name__ == "__main__":
    run_stage(tables)
