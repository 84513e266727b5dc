from mdsdi.pipeline.entry import run_stage
from mdsdi.pipeline.train import train

if __name__ == "__main__":
    run_stage(train)
