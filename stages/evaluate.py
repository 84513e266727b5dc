from mdsdi.pipeline.evaluate import evaluate

from mdsdi.pipeline.entry import run_stage

if __name__ == "__main__":
    run_stage(evaluate)
