def paper_ref() -> None:
    """Make the git revision `paper`, for `dvc metrics diff paper`."""
    from mdsdi.params_file import load_config
    from mdsdi.pipeline.paper_ref import write_paper_ref

    write_paper_ref(load_config())
    print("The revision `paper` holds the published numbers. Compare with: dvc metrics diff paper")
