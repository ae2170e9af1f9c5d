name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup update stable
      - run: scripts/test

  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-latest, target: aarch64-apple-darwin }
          - { runner: windows-latest, target: x86_64-pc-windows-msvc, suffix: .exe }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build the command
        run: |
          rustup update stable
          cargo install --locked --path crates/whaam-cli --root staged --target-dir staged/build
          staged/bin/whaam selftest
          mkdir dist
          cp LICENSE-* staged/bin
          tar -czf "dist/whaam-${{ matrix.target }}.tar.gz" -C staged/bin "whaam${{ matrix.suffix }}" LICENSE-APACHE LICENSE-MIT
      - name: Build the C library
        run: |
          scripts/install-c staged/libwhaam
          cp LICENSE-* staged/libwhaam
          tar -czf "dist/libwhaam-${{ matrix.target }}.tar.gz" -C staged libwhaam
      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          args: --release --out dist
      - name: Train from the wheel
        run: |
          python -m pip install dist/*.whl
          python -m whaam selftest
          python -m whaam train examples/digits/model.onnx --data examples/digits/train.csv --out digits.onnx
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist

  mobile:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-latest, target: aarch64-linux-android }
          - { runner: macos-latest, target: aarch64-apple-ios }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the small C library
        run: |
          rustup update stable
          rustup target add ${{ matrix.target }}
          export CARGO_TARGET_AARCH64_LINUX_ANDROID_LINKER=$ANDROID_NDK_HOME/toolchains/llvm/prebuilt/linux-x86_64/bin/aarch64-linux-android24-clang
          scripts/install-c libwhaam --no-default-features --target ${{ matrix.target }}
          cp LICENSE-* libwhaam
          mkdir dist
          tar -czf "dist/libwhaam-${{ matrix.target }}.tar.gz" libwhaam
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist

  npm:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - name: Build the package
        run: |
          rustup update stable
          rustup target add wasm32-unknown-unknown
          scripts/build-npm
          mkdir dist
          npm pack ./npm --pack-destination dist
      - uses: actions/upload-artifact@v4
        with:
          name: npm
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: [test, build, mobile, npm]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
