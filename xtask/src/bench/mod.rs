#[derive(clap::Args)]
pub struct Args {}
pub fn run(_: &xshell::Shell, _: &Args) -> anyhow::Result<()> {
    Ok(())
}
