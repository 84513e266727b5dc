from mdsdi.pipeline.entry import run_stage
from mdsdi.pipeline.sweep import sweep_stage

if __name__ == "__main__":
    run_stage(sweep_stage)
