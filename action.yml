name: ampmigrate
description: Find NVIDIA apex.amp code, and report or write its migration to torch.amp
branding:
  icon: zap
  color: orange

inputs:
  paths:
    description: The files and folders to migrate, one on each line.
    default: "."
  args:
    description: More flags for `ampmigrate rewrite`, such as `--device auto`. No shell expands them.
    default: ""
  write:
    description: Whether to rewrite the files in the workspace, `true` or `false`.
    default: "false"
  fail-on:
    description: >-
      `changes` fails while a file would change or work is left by hand, `manual` only for the
      latter, and `never` only for an error.
    default: changes
  sarif-file:
    description: Where to write a SARIF report. By default there is none.
    default: ""
  python:
    description: The Python, 3.10 or later, that ampmigrate runs on. Nothing is installed into it.
    default: python3

outputs:
  changed-files:
    description: The number of files that changed, or would change.
    value: ${{ steps.migrate.outputs.changed-files }}
  setups:
    description: The number of setups found.
    value: ${{ steps.migrate.outputs.setups }}
  manual-findings:
    description: The number of findings left to do by hand.
    value: ${{ steps.migrate.outputs.manual-findings }}
  description-file:
    description: The path of the pull-request description, in Markdown.
    value: ${{ steps.migrate.outputs.description-file }}
  json-file:
    description: The path of the JSON report.
    value: ${{ steps.migrate.outputs.json-file }}

# Inputs reach the scripts through `env` alone. Python's -I keeps the checked-out code off its path.
runs:
  using: composite
  steps:
    - id: install
      name: Install ampmigrate
      shell: bash
      env:
        INPUT_PYTHON: ${{ inputs.python }}
        # `rewrite` needs no CPU kernels, and without a compiler the build leaves them out.
        CC: no-compiler
        CXX: no-compiler
      run: |
        venv="$RUNNER_TEMP/ampmigrate-venv"
        [ -d "$venv" ] || "$INPUT_PYTHON" -I -m venv "$venv"
        python="$venv/bin/python"
        [ -e "$python" ] || python="$venv/Scripts/python.exe"
        "$python" -I -m pip install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"
        echo "python=$python" >> "$GITHUB_OUTPUT"

    - id: migrate
      name: Run ampmigrate
      shell: bash
      env:
        VENV_PYTHON: ${{ steps.install.outputs.python }}
        INPUT_PATHS: ${{ inputs.paths }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_WRITE: ${{ inputs.write }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
        INPUT_SARIF_FILE: ${{ inputs.sarif-file }}
      run: |
        "$VENV_PYTHON" -I -m ampmigrate.action
