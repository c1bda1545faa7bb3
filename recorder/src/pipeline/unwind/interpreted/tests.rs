//! Tests of merging interpreted frames with native frames.

use std::hash::BuildHasher;
use std::sync::Arc;

use super::*;
use crate::format::Tid;
use crate::format::interpreted::Code;
use crate::format::record::Mode;
use crate::format::sample::marker;
use crate::host::clock::Clock;

const EVAL_LOOP: Range<u64> = 0xe0..0xf0;

/// An interpreted function: its name and its file.
#[derive(Debug, Hash)]
struct Function(Option<String>, &'static str);

impl Code for Function {
    fn fingerprint(&self) -> u64 {
        foldhash::quality::FixedState::default().hash_one(self)
    }

    fn name(&self) -> Option<&str> {
        self.0.as_deref()
    }

    fn file(&self) -> Option<&str> {
        Some(self.1)
    }

    fn line_at(&self, _: u64) -> Option<u32> {
        Some(7)
    }
}

fn frame(name: &str) -> Link {
    Link::Frame(Arc::new(Function(Some(name.into()), "/srv/shop/app.py")), 0)
}

fn name_of(machine: &mut Machine, address: u64) -> String {
    let thread = machine.view(Pid(1), Tid(1));
    let symbols = &thread.machine.symbols;
    match symbols.symbol_at(thread.locate(Mode::User, address)) {
        Some(symbol) => String::from_utf8_lossy(symbols.raw_name(symbol)).into(),
        None => format!("{address:x}"),
    }
}

/// Merges the frames, and returns their names, leaf first. The native frames have stack pointers of
/// 100, 200 and so on.
fn merged(native: &[u64], interpreted: Option<InterpretedStack>) -> (String, Option<Cut>) {
    let mut machine = Machine::live(Clock::MONOTONIC);
    let mut functions = Functions::default();
    let mut stack = Stack::default();
    stack.chain.extend([marker::USER].iter().chain(native).map(|&address| U64::new(address)));
    stack.first_unwound = 1;
    stack.stack_pointers.extend((100..).step_by(100).take(native.len()));
    stack.interpreted = interpreted.map(Box::new);
    functions.make_room(&mut machine, "Python", &mut 0);
    place_runs(&EVAL_LOOP, &mut stack);
    merge_frames(&mut machine, &mut functions, &EVAL_LOOP, false, &mut stack, &mut Vec::new());
    let names = stack.chain[1..].iter().map(|address| name_of(&mut machine, address.get()));
    let text = Vec::from_iter(names).join(" ").replace(" (shop/app.py)", "");
    (text.replace("[missing Python frames]", "?"), stack.cut)
}

fn whole(links: impl Into<Vec<Link>>) -> Option<InterpretedStack> {
    Some(InterpretedStack { links: links.into(), cut: None })
}

#[test]
fn each_run_goes_inside_the_native_frame_that_holds_its_end() {
    let links = [frame("key"), Link::End(250), frame("sort"), frame("main"), Link::End(499)];
    assert_eq!(
        merged(&[1, 0xe1, 2, 0xe2, 3], whole(links)),
        ("1 key e1 2 sort main e2 3".into(), None)
    );
    // The compiler may have moved part of the eval loop elsewhere.
    assert_eq!(merged(&[4, 3], whole([frame("f"), Link::End(100)])), ("f 4 3".into(), None));
}

#[test]
fn runs_without_addresses_are_paired_with_eval_loops_from_the_root() {
    let runs = || whole([frame("g"), Link::End(0), frame("f"), Link::End(0)]);
    assert_eq!(merged(&[1, 0xe1, 2, 0xe2, 3], runs()), ("1 g e1 2 f e2 3".into(), None));
    assert_eq!(merged(&[0xe1, 0xe2, 0xe3, 3], runs()), ("e1 g e2 f e3 3".into(), None));
    assert_eq!(merged(&[1, 0xe1, 3], runs()), ("g 1 f e1 3".into(), None));
    assert_eq!(merged(&[0xe1, 0xe2, 0xe3, 0xe4], runs()).1, Some(Cut::BadStack));
}

#[test]
fn frames_beyond_a_native_stack_that_is_cut_follow_it() {
    let links = [frame("f"), Link::End(150), frame("g"), Link::End(900)];
    assert_eq!(merged(&[0xe1, 2], whole(links)).0, "f e1 2 g");
}

#[test]
fn whatever_is_missing_is_marked() {
    let native = &[1, 0xe1, 2, 0xe2, 3];
    let bad = Some(Cut::BadStack);
    assert_eq!(merged(native, None), ("1 ? e1 2 e2 3".into(), bad));
    assert_eq!(merged(&[0xe1, 3], None), ("? e1 3".into(), bad));
    assert_eq!(
        merged(native, whole([frame("f"), Link::End(250)])),
        ("1 f e1 2 ? e2 3".into(), bad)
    );
    let nameless = Link::Frame(Arc::new(Function(None, "")), 0);
    assert_eq!(merged(&[0xe1, 3], whole([nameless, frame("f"), Link::End(100)])).0, "? f e1 3");
    let deep = InterpretedStack { links: vec![frame("f"), frame("f")], cut: Some(Cut::TooDeep) };
    assert_eq!(merged(native, Some(deep)), ("1 f f ? e1 2 e2 3".into(), Some(Cut::TooDeep)));
}

#[test]
fn a_thread_that_runs_no_python_lacks_nothing() {
    assert_eq!(merged(&[1, 2], None), ("1 2".into(), None));
    assert_eq!(merged(&[0xe1, 2], whole([])), ("e1 2".into(), None));
}

#[test]
fn ever_new_functions_take_bounded_memory_and_get_their_own_names() {
    let mut machine = Machine::live(Clock::MONOTONIC);
    let mut functions = Functions::default();
    let mut next_volume = 0;
    for number in 0..2000 {
        let name = format!("{number}{}", "x".repeat(20_000));
        functions.make_room(&mut machine, "Python", &mut next_volume);
        let address = functions.address(&mut machine, &Function(Some(name.clone()), "a"), 0);
        assert_eq!(name_of(&mut machine, address.unwrap()), name + " (a)");
    }
    assert!((400..1000).contains(&machine.symbols.embedded_names().count()));
}
