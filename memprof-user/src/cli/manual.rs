//! `memprof completions` and `memprof man`, both made from the parser.

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;

use super::print;

pub fn completions(shell: Shell, mut parser: Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut parser, "memprof", &mut script);
    print::deliver(None, |out| out.write_all(&script))
}

/// One page, with a section for each verb.
pub fn man(mut parser: Command) -> Result<()> {
    parser.build();
    print::deliver(None, |out| {
        let page = clap_mangen::Man::new(parser.clone());
        page.render_title(out)?;
        page.render_name_section(out)?;
        page.render_synopsis_section(out)?;
        for verb in parser.get_subcommands().filter(|verb| !verb.is_hide_set() && verb.get_name() != "help") {
            let mut options = Vec::new();
            clap_mangen::Man::new(verb.clone()).render_options_section(&mut options)?;
            let (name, about) = (verb.get_name(), verb.get_about().unwrap_or_default());
            write!(
                out,
                ".SH \"memprof {name}\"\n{about}.\n{}",
                String::from_utf8_lossy(&options).replace(".SH ", ".SS ")
            )?;
        }
        page.render_extra_section(out)
    })
}
