from mdsdi.pipeline.datasets import download
from mdsdi.pipeline.entry import run_stage

if __name__ == "__main__":
    run_stage(download)
