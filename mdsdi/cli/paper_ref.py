def paper_ref() -> None:
    """Make the git revision `paper`, for `dvc metrics diff paper`."""
    from mdsdi.commands.paper_ref import write_paper_ref
    from mdsdi.planning.params import load_config

    write_paper_ref(load_config())
    print("The revision `paper` holds the published numbers. Compare with: dvc metrics diff paper")
