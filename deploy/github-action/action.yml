name: memprof gate
description: Fails the job if a build has regressed, and names the functions that did it
inputs:
  command:
    description: The command of the build to judge. Without one, the benchmarks come from memprof.toml
    default: ""
  against:
    description: The command of the earlier build
    default: ""
  arguments:
    description: Further arguments of `memprof gate`, separated by spaces
    default: ""
outputs:
  verdict:
    description: pass, regression or inconclusive
    value: ${{ steps.gate.outputs.verdict }}
runs:
  using: composite
  steps:
    - name: Install memprof
      shell: bash
      run: command -v memprof || cargo install --locked --path "$GITHUB_ACTION_PATH/../../memprof-user"
    - name: Judge
      id: gate
      shell: bash
      # Through the environment, so that no input becomes part of a script.
      env:
        COMMAND: ${{ inputs.command }}
        AGAINST: ${{ inputs.against }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: '"$GITHUB_ACTION_PATH/gate.sh"'
