from mdsdi.pipeline.entry import run_stage
from mdsdi.pipeline.records import records

if __name__ == "__main__":
    run_stage(records)
