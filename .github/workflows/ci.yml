name: CI

on:
  push:
    branches: [main]
  pull_request:
  # The whole matrices and the release build run once a week.
  schedule:
    - cron: "17 3 * * 0"

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ github.event_name == 'schedule' && 180 || 60 }}
    # In a container the script is root, which it needs for Debian's packages; the privilege is for network namespaces.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run ${{ github.event_name == 'schedule' && 'full' || '' }}
