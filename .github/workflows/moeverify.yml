name: moeverify

on:
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - id: setup
        run: scripts/setup
      - name: Compile for every architecture
        run: .venv/bin/moeverify compile --out reports/runs/compiled
      - name: Interpret with gfx942's formats
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: .venv/bin/moeverify run --suite smoke --arch gfx942 --out reports/runs/interpreted-gfx942
      - name: Interpret with gfx950's formats
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: .venv/bin/moeverify run --suite smoke --arch gfx950 --out reports/runs/interpreted-gfx950
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: runs-cpu
          path: reports/runs
          overwrite: true

  sweeps:
    if: ${{ github.event_name != 'pull_request' }}
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/sweeps

  gpu:
    # Self-hosted runners are for code that has been reviewed.
    if: ${{ github.event_name != 'pull_request' }}
    strategy:
      fail-fast: false
      matrix:
        arch: [gfx942, gfx950]
        shard: [1, 2]
    runs-on: [self-hosted, linux, "${{ matrix.arch }}"]
    timeout-minutes: 240
    env:
      ARCH: ${{ matrix.arch }}
      SHARD: ${{ matrix.shard }}
      SHARDS: 2
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: scripts/setup
      # Without a GPU the suite would be interpreted, and could pass.
      - name: Require the GPU
        shell: bash
        run: .venv/bin/moeverify doctor | tee /dev/stderr | grep "labelled $ARCH, device" > /dev/null
      - name: Run the nightly suite
        run: .venv/bin/moeverify run --suite nightly --shard "$SHARD/$SHARDS" --out "reports/runs/$ARCH-$SHARD"
      - uses: actions/upload-artifact@v4
        if: ${{ always() }}
        with:
          name: runs-${{ matrix.arch }}-${{ matrix.shard }}
          path: reports/runs
          overwrite: true

  report:
    needs: [cpu, gpu]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/setup
      - uses: actions/download-artifact@v4
        with:
          pattern: runs-*
          path: reports/runs
          merge-multiple: true
      - run: .venv/bin/moeverify merge reports/runs/* --out merged
      - name: Summary
        if: ${{ !cancelled() && hashFiles('merged/report.md') != '' }}
        run: cat merged/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: merged
          overwrite: true
      # An architecture whose runners all failed to start leaves no folder for `merge` to miss.
      - name: Require every job
        if: ${{ contains(needs.*.result, 'failure') || contains(needs.*.result, 'cancelled') }}
        run: exit 1
