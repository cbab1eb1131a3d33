//! Node. With the right flags, V8 keeps a map file up to date by itself.

use super::jit::Compiler;
use super::{Exports, Found, Runtime};
use crate::process::{Binary, SourceLine};

/// `node::Start`
pub const SYMBOL: &str = "_ZN4node5StartEiPPc";

pub struct V8;

impl Runtime for V8 {
    fn recognise(&self, _: &Binary, exports: &Exports) -> Option<Found> {
        exports.contains_key(SYMBOL).then_some(Found::Jit(&Self))
    }

    fn launch_flags(&self) -> Option<(&'static str, &'static str)> {
        Some(("NODE_OPTIONS", "--perf-basic-prof --interpreted-frames-native-stack"))
    }
}

impl Compiler for V8 {
    /// Reads `JS:*name file:line:column`. The mark gives the tier, which is dropped so that a function's samples merge.
    fn source_line(&self, name: &str) -> SourceLine {
        let script = || {
            let (kind, rest) = name.split_once(':')?;
            matches!(kind, "JS" | "LazyCompile" | "Function" | "InterpretedFunction" | "Script" | "Eval")
                .then_some(())?;
            let rest = rest.trim_start_matches(['~', '^', '+', '*', '\'']);
            // Both the name and the path may hold spaces.
            let space =
                [" /", " file:", " node:"].iter().find_map(|start| rest.find(start)).or_else(|| rest.rfind(' '))?;
            let (file, line) = rest[space + 1..].rsplit_once(':')?.0.rsplit_once(':')?;
            let function = match &rest[..space] {
                "" => format!("(anonymous {}:{line})", file.rsplit('/').next()?),
                function => function.to_owned(),
            };
            Some(SourceLine { function, file: file.trim_start_matches("file://").to_owned(), line: line.parse().ok()? })
        };
        script().unwrap_or_else(|| SourceLine { function: name.to_owned(), file: String::new(), line: 0 })
    }

    fn is_launch_file(&self, name: &str, own_pid: u32) -> bool {
        name.starts_with("isolate-0x") && name.ends_with(&format!("-{own_pid}-v8.log"))
    }

    fn without_map(&self) -> Option<&'static str> {
        Some("JavaScript functions have no names: start node with --perf-basic-prof --interpreted-frames-native-stack")
    }
}
