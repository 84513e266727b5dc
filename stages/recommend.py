from mdsdi.pipeline.entry import run_stage
from mdsdi.pipeline.recommend import recommend_stage

if __name__ == "__main__":
    run_stage(recommend_stage)
