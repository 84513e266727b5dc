from mdsdi.pipeline.collect import collect_or_train
from mdsdi.pipeline.entry import run_stage

if __name__ == "__main__":
    run_stage(collect_or_train)
