#!/usr/bin/env bash
# Runs the gate for action.yml. An inconclusive verdict is a warning.
set -uo pipefail

read -r -d '' -a words <<<"$ARGUMENTS"
[[ -z $AGAINST ]] || words+=(--against "$AGAINST")
[[ -z $COMMAND ]] || words+=(-- "$COMMAND")
# Culprits need root. The commands still run as this user.
as_root=()
if [[ $EUID != 0 ]] && sudo -n true 2>/dev/null; then
    as_root=(sudo --preserve-env env "PATH=$PATH")
fi

"${as_root[@]}" memprof gate --markdown - "${words[@]}" >>"$GITHUB_STEP_SUMMARY"
case $? in
0) echo verdict=pass >>"$GITHUB_OUTPUT" ;;
1)
    echo verdict=regression >>"$GITHUB_OUTPUT"
    echo "::error title=memprof gate::A regression. The job's summary names the functions."
    exit 1
    ;;
3)
    echo verdict=inconclusive >>"$GITHUB_OUTPUT"
    echo "::warning title=memprof gate::Inconclusive. The job's summary says what would settle it."
    ;;
*) exit 2 ;;
esac
