# Only `plan` reads params.yaml. It writes one small file for each later stage, holding the values that stage
# uses and a digest of its code, so a stage reruns only when its own file changes.
vars:
  - data/inputs/stages.yaml

stages:
  watch_dataset:
    foreach: ${own_datasets}
    do:
      cmd: python -m stages.watch dataset ${key}
      always_changed: true
      outs:
        - data/inputs/dataset-${key}.json

  watch_method:
    foreach: ${own_methods}
    do:
      cmd: python -m stages.watch method ${key}
      always_changed: true
      outs:
        - data/inputs/method-${key}.json

  # Only where data.root, a weights file or Hub weights are in use: `plan` keeps this list.
  watch_shared:
    foreach: ${mdsdi_watches}
    do:
      cmd: python -m stages.watch shared ${item}
      always_changed: true
      outs:
        - data/inputs/shared-${item}.json

  plan:
    cmd: python -m stages.plan
    deps:
      - data/inputs
      - mdsdi
      - stages
    params:
      - params.yaml:
    outs:
      - data/plan

  # It trains the grid's missing runs side by side. No stage depends on it, so a named one trains only its own runs.
  sweep:
    cmd: python -m stages.sweep
    deps:
      - data/plan/sweep.json
    outs:
      - data/swept.json

  download:
    foreach: ${grid.datasets}
    do:
      cmd: python -m stages.download ${item}
      deps:
        - data/plan/download/${item}.json
      outs:
        - data/datasets/${item}

  split:
    foreach: ${grid.datasets}
    do:
      cmd: python -m stages.split ${item}
      deps:
        - data/plan/split/${item}.json
        - data/datasets/${item}/dataset.json
      outs:
        - data/splits/${item}

  train:
    matrix:
      env: ${grid.test_envs}
      method: ${grid.methods}
    cmd: python -m stages.train ${item.env}/${item.method}
    deps:
      - data/plan/train/${item.env}/${item.method}.json
      - data/splits/${item.env}
    outs:
      - data/models/${item.env}/${item.method}

  ablate:
    matrix:
      env: ${grid.ablation_envs}
      setting: ${grid.ablations}
    cmd: python -m stages.train ${item.env}/ablation-${item.setting}
    deps:
      - data/plan/train/${item.env}/ablation-${item.setting}.json
      - data/splits/${item.env}
    outs:
      - data/models/${item.env}/ablation-${item.setting}

  evaluate:
    foreach: ${grid.datasets}
    do:
      cmd: python -m stages.evaluate ${item}
      deps:
        - data/plan/evaluate/${item}.json
        - data/datasets/${item}/dataset.json
        - data/models/${item}
      outs:
        - data/results/${item}

  # It does nothing without grid.recommend, which the profile `compare` sets.
  recommend:
    foreach: ${grid.datasets}
    do:
      cmd: python -m stages.recommend ${item}
      deps:
        - data/plan/recommend/${item}.json
        - data/results/${item}
      outs:
        - data/recommended/${item}

  # Runs that were trained elsewhere and committed as records. They stay apart from what the grid measures.
  records:
    cmd: python -m stages.records
    deps:
      - data/plan/records.json
      - records
    outs:
      - data/results/_records.json
      - metrics/records.json:
          cache: false

  tables:
    cmd: python -m stages.tables
    deps:
      - data/plan/report.json
      - data/results
    outs:
      - metrics/tables:
          cache: false
      - metrics/plots:
          cache: false
      - metrics/results.json:
          cache: false
    metrics:
      - metrics/summary.json:
          cache: false

  figures:
    cmd: python -m stages.figures
    deps:
      - data/plan/report.json
      - data/results
    outs:
      - metrics/figures:
          cache: false

  report:
    cmd: python -m stages.report
    deps:
      - data/plan/report.json
      - data/results
      - metrics/figures
    outs:
      - metrics/report.html:
          cache: false

plots:
  - metrics/plots/validation.csv:
      template: metrics/plots/curves.vega.json
      title: Source-validation accuracy
      x: step
      y: accuracy
  - metrics/plots/losses.csv:
      template: metrics/plots/curves.vega.json
      title: Logged values
      x: step
      y: value
  - metrics/plots/confusion.csv:
      template: metrics/plots/confusion.vega.json
      title: Held-out confusion
      x: predicted
      y: actual
