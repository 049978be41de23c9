name: Gate a converted model
description: Run a tfjs, ONNX, LiteRT or SavedModel export on real runtimes, and fail unless it is right.
inputs:
  model:
    description: >-
      A tfjs directory or .json file, an .onnx or .tflite file, or a SavedModel.
      Leave it out to run every gate in conformance.toml or [tool.conformance].
  config:
    description: The configuration file, if it is neither conformance.toml nor pyproject.toml.
  reference:
    description: A JAX case, a runtime, or another model. Leave it out to use saved tensors.
  inputs:
    description: A file of saved inputs.
  expected:
    description: A file of the outputs for them.
  runtimes:
    description: Comma-separated runtimes. By default, those of the model's format.
  profiles:
    description: Comma-separated device profiles.
  arguments:
    description: More arguments of `conformance gate`, one to a line.
  out:
    description: The directory for the report. By default the configuration's, or else conformance-report.
  python:
    description: The job's own Python, 3.11 or later, on which to install the tool. By default it sets up 3.11.
  toolchain:
    description: The Python whose JAX or onnxruntime to use, such as `python`. By default it installs a pinned one.
  cache:
    description: Whether to keep the installs in GitHub's cache.
    default: "true"
outputs:
  report:
    description: The path of report.json, for `conformance verify`.
    value: ${{ steps.gate.outputs.report }}
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      id: python
      if: inputs.python == ''
      with:
        python-version: "3.11"
        update-environment: false
    - name: Name the cache
      id: cache
      if: inputs.cache == 'true'
      shell: bash
      env:
        PYTHON: ${{ inputs.python || steps.python.outputs.python-path }}
        SETUP_PYTHON: ${{ steps.python.outputs.python-path }}
      run: bash "$GITHUB_ACTION_PATH/action/name_cache.sh"
    - uses: actions/cache/restore@v5
      id: restore
      if: steps.cache.outputs.is-first-use == 'true'
      with:
        path: ${{ steps.cache.outputs.paths }}
        key: ${{ steps.cache.outputs.prefix }}
        restore-keys: ${{ steps.cache.outputs.prefix }}
    - name: Install conformance
      id: install
      shell: bash
      env:
        PYTHON: ${{ inputs.python || steps.python.outputs.python-path }}
        SETUP_PYTHON: ${{ steps.python.outputs.python-path }}
      run: bash "$GITHUB_ACTION_PATH/action/install.sh"
    - name: Gate
      id: gate
      shell: bash
      # Through the environment, so that no input is ever read as shell code.
      env:
        SETUP_PYTHON: ${{ steps.python.outputs.python-path }}
        GATE_MODEL: ${{ inputs.model }}
        GATE_CONFIG: ${{ inputs.config }}
        GATE_REFERENCE: ${{ inputs.reference }}
        GATE_INPUTS: ${{ inputs.inputs }}
        GATE_EXPECTED: ${{ inputs.expected }}
        GATE_RUNTIMES: ${{ inputs.runtimes }}
        GATE_PROFILE: ${{ inputs.profiles }}
        GATE_TOOLCHAIN: ${{ inputs.toolchain }}
        GATE_OUT: ${{ inputs.out }}
        GATE_ARGUMENTS: ${{ inputs.arguments }}
      run: bash "$GITHUB_ACTION_PATH/action/gate.sh"
    # Saved here, since the cache action's own last step would skip a job whose gate failed.
    - name: List the installs
      id: installs
      if: ${{ !cancelled() && inputs.cache == 'true' && steps.install.outcome == 'success' }}
      shell: bash
      env:
        PREFIX: ${{ steps.cache.outputs.prefix }}
      run: bash "$GITHUB_ACTION_PATH/action/key_installs.sh"
    - uses: actions/cache/save@v5
      if: ${{ !cancelled() && steps.installs.outputs.key && steps.installs.outputs.key != steps.restore.outputs.cache-matched-key }}
      with:
        path: ${{ steps.cache.outputs.paths }}
        key: ${{ steps.installs.outputs.key }}
