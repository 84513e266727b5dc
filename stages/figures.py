from mdsdi.pipeline.entry import run_stage
from mdsdi.pipeline.publish import figures

if __name__ == "__main__":
    run_stage(figures)
