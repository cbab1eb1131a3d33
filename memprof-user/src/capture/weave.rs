//! Puts an interpreter's frames in the place of the native frames that run them.

use memprof_common::{ScriptFrame, frame_kind};

use crate::unwind::Frame;

pub enum Woven<'a> {
    Native(&'a Frame),
    Script(&'a ScriptFrame),
}

/// Both stacks are innermost first, and so is what `emit` gets.
pub fn weave<'a>(native: &'a [Frame], script: &'a [ScriptFrame], mut emit: impl FnMut(Woven<'a>)) {
    let mut calls = script.split_inclusive(|frame| frame.kind == frame_kind::ANCHOR).peekable();
    let emit_call = |call: &'a [ScriptFrame], emit: &mut dyn FnMut(Woven<'a>)| {
        call.iter().filter(|frame| frame.kind == frame_kind::PYTHON).map(|frame| emit(Woven::Script(frame))).count() > 0
    };
    for (index, frame) in native.iter().enumerate() {
        // A frame's variables lie between its stack pointer and its caller's.
        let top = native.get(index + 1).map_or(0, |caller| caller.sp);
        let is_here =
            |call: &&[ScriptFrame]| call.last().is_some_and(|last| last.kind == frame_kind::ANCHOR && last.key < top);
        let mut is_replaced = false;
        while let Some(call) = calls.next_if(is_here) {
            is_replaced |= emit_call(call, &mut emit) && call.last().is_some_and(|anchor| anchor.key >= frame.sp);
        }
        if !is_replaced {
            emit(Woven::Native(frame));
        }
    }
    // If the native walk stopped short, the interpreter's frames still say who called.
    for call in calls {
        emit_call(call, &mut emit);
    }
}
