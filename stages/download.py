from mdsdi.pipeline.entry import run_stage
from mdsdi.pipeline.datasets import download

if __name__ == "__main__":
    run_stage(download)
