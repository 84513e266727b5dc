from mdsdi.pipeline.entry import run_stage
from mdsdi.pipeline.datasets import split

if __name__ == "__main__":
    run_stage(split)
