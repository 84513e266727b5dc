from mdsdi.pipeline.datasets import split
from mdsdi.pipeline.entry import run_stage

if __name__ == "__main__":
    run_stage(split)
