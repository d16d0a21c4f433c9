name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The tests install Debian's packages, make their guests out of them, and build a cluster out of namespaces.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --shm-size 1g
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The installs from a git URL clone this checkout.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Give ordinary users what the kernel's defaults give them
        run: |
          echo 2 > /proc/sys/kernel/perf_event_paranoid
          echo 0 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - run: |
          git config --global --add safe.directory '*'
          rustup component add clippy rustfmt
          rustup target add aarch64-unknown-linux-gnu
          .ci/run
