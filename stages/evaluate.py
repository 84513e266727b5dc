from mdsdi.pipeline.entry import run_stage
from mdsdi.pipeline.evaluate import evaluate

if __name__ == "__main__":
    run_stage(evaluate)
