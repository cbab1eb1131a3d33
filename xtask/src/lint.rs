//! Formatting, linters and type checkers, for every language in the project.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::tools;

pub fn run(shell: &Shell) -> Result<()> {
    tools::rust_components(shell)?;
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "cargo clippy --locked --workspace --all-targets --all-features -- -D warnings").run()?;
    let deny = tools::conda_environment(shell, "cargo-deny", &["--no-deps", "cargo-deny=0.19"])?;
    cmd!(shell, "{deny}/bin/cargo-deny --locked check licenses").run()?;
    let sources = |patterns: &[&str]| -> Result<Vec<String>> {
        Ok(cmd!(shell, "git ls-files --cached --others --exclude-standard {patterns...}")
            .read()?
            .lines()
            .map(str::to_owned)
            .collect())
    };
    let (scratch, tools) = (shell.create_temp_dir()?, tools::directory());
    let scratch = scratch.path();

    let c = sources(&["*.c", "*.cc"])?;
    cmd!(shell, "clang-tidy --quiet {c...} -- -D_GNU_SOURCE -Wall -Wextra").run()?;

    let shell_scripts = sources(&["*.sh", ".ci/run"])?;
    cmd!(shell, "shellcheck {shell_scripts...}").run()?;

    let (python, linters) =
        (&sources(&["*.py"])?, tools::conda_environment(shell, "python-linters", &["ruff=0.16", "mypy=2.3"])?);
    cmd!(shell, "{linters}/bin/ruff check --no-cache {python...}").run()?;
    cmd!(shell, "{linters}/bin/mypy --strict --cache-dir {scratch} {python...}").run()?;

    let (go, java) = (sources(&["*.go"])?, sources(&["*.java"])?);
    ensure!(cmd!(shell, "gofmt -l {go...}").read()?.is_empty(), "run gofmt");
    for module in ["tests/sinks", "tests/workloads/go"] {
        cmd!(shell, "go vet -C {module} ./...").run()?;
    }
    cmd!(shell, "javac -Xlint:all -Werror -d {scratch} {java...}").run()?;

    let (scripts, node) = (&sources(&["*.js"])?, tools.join("node"));
    cmd!(shell, "{node}/node_modules/.bin/eslint --config xtask/eslint.config.cjs {scripts...}")
        .env("NODE_PATH", node.join("node_modules"))
        .run()?;
    for script in scripts.iter().filter(|script| !script.starts_with("tests/")) {
        cmd!(shell, "{node}/node_modules/.bin/tsc --noEmit --allowJs --checkJs --strict --target es2022 --lib es2022,dom,dom.iterable {script}")
            .run()?;
    }
    Ok(())
}
