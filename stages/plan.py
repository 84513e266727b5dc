from mdsdi.pipeline.entry import run_stage
from mdsdi.pipeline.planning import plan

if __name__ == "__main__":
    run_stage(plan)
