# Deploy from the project's folder, where the Prefect worker will then look for the flows:
#
#   prefect work-pool create hetero --type process
#   python -m blocks.save
#   prefect --no-prompt deploy --all --prefect-file deployments/prefect.yaml
#
# By default, the deployments use the generated rows that `python -m deployments.samples`
# writes. Relative paths start from the project's folder. Unless the Dask workers share that
# folder, give URLs such as hdfs://lake/trips or s3://bucket/trips.
name: prefect-hetero

definitions:
  work_pool: &work_pool
    name: hetero
  # A Block's name is looked up when a run starts, so editing the Block needs no new deployment.
  cluster: &cluster hetero-local-cluster/laptop
  prepare: &prepare tasks.preparing:prepare
  # For runs that would write to the same place. Later runs are queued.
  one_at_a_time: &one_at_a_time
    limit: 1
    collision_strategy: ENQUEUE

deployments:
  - name: on-demand
    entrypoint: flows/ready.py:train_flow
    work_pool: *work_pool
    concurrency_limit: *one_at_a_time
    parameters:
      data: sample/train
      valid: sample/valid
      label: label
      out: output/model
      params: {max_depth: 6, eval_metric: auc}
      rounds: 50
      prepare: *prepare
      cluster: *cluster

  - name: search
    entrypoint: flows/ready.py:tune_flow
    work_pool: *work_pool
    concurrency_limit: *one_at_a_time
    parameters:
      # It needs the extra `tune`. The form shows the default `space`, which you can edit there.
      data: sample/train
      valid: sample/valid
      label: label
      out: output/tuned
      params: {eval_metric: auc}
      trials: 12
      rounds: 50
      early_stopping_rounds: 10
      prepare: *prepare
      cluster: *cluster

  - name: nightly
    entrypoint: flows/ready.py:retrain_flow
    work_pool: *work_pool
    concurrency_limit: *one_at_a_time
    schedules:
      - cron: "30 2 * * *"
        timezone: &timezone UTC
    parameters:
      # {date} is the day before the scheduled start. For a backfill, run with `-p date=2026-03-01`.
      data: sample/days/{date}
      timezone: *timezone
      success_wait_seconds: 3600
      min_rows: 1000
      valid: sample/valid
      compare: auc
      tolerance: 0.01
      label: label
      out: output/nightly
      params: {max_depth: 6, eval_metric: auc}
      rounds: 200
      early_stopping_rounds: 10
      prepare: *prepare
      cluster: *cluster

  - name: batch
    entrypoint: flows/ready.py:predict_flow
    work_pool: *work_pool
    concurrency_limit: *one_at_a_time
    parameters:
      # Or output/nightly/latest, for the newest model that has passed its checks.
      model: output/model
      data: sample/valid
      keep: [label]
      out: output/predictions
      overwrite: true
      prepare: *prepare
      cluster: *cluster

  # The worked flows. Their sample files are synthetic, with the columns of the real ones.
  - name: years
    entrypoint: flows/taxi.py:taxi_fares
    work_pool: *work_pool
    concurrency_limit: *one_at_a_time
    parameters:
      data: sample/taxi
      # A forest needs the extra `cuml`, or `sklearn` where there is no GPU.
      estimator: xgboost
      max_depth: 4
      out: output/taxi
      cluster: *cluster

  - name: shards
    entrypoint: flows/higgs.py:higgs
    work_pool: *work_pool
    concurrency_limit: *one_at_a_time
    parameters:
      # Each host reads what it has under these paths.
      train: sample/higgs/train
      valid: sample/higgs/valid
      out: output/higgs
      cluster: *cluster

  - name: partitioned
    entrypoint: flows/scoring.py:batch_scoring
    work_pool: *work_pool
    concurrency_limit: *one_at_a_time
    parameters:
      # The model that higgs/shards saves. Or a URL such as s3://models/higgs, with `storage`.
      model: output/higgs
      data: sample/higgs/new
      keep: [event]
      partition_on: [run]
      out: output/higgs-scores
      overwrite: true
      cluster: *cluster

  - name: release
    entrypoint: flows/flights.py:flight_delays
    work_pool: *work_pool
    concurrency_limit: *one_at_a_time
    parameters:
      # It needs the extras `delta` and `mlflow`, and the MLflow server that this Block names.
      tracking: hetero-mlflow/team
      table: sample/flights
      min_aucpr: 0.5
      out: output/flights
      cluster: *cluster

  - name: scaling
    entrypoint: flows/sweep.py:sweep_flow
    work_pool: *work_pool
    concurrency_limit: *one_at_a_time
    parameters:
      out: output/sweep
      trees: 30
      repeats: 3
      cluster: *cluster
