//! Debian's Python and each version from conda-forge, recorded without the interpreter's help.

use std::env;

use recorder_tests::host::{self, avoid_stalls};
use recorder_tests::sandbox;

use super::*;

const DEBIANS: &str = "/usr/bin/python3.11";
const MISSING: &str = "[missing Python frames]";
const FAULTS: &str = "--runtimes -e page-faults:u -c 1 -m 16M";
const ONLY_TOUCHED: &str = "addr >= 0x200000000000, addr < 0x300000000000";

fn in_conda(version: &str, program: &str) -> Option<String> {
    let Ok(folder) = env::var("RECORDER_PYTHONS") else {
        host::skip("needs conda-forge's Pythons: run `cargo xtask test`");
        return None;
    };
    Some(format!("{folder}/{version}/bin/{program}"))
}

/// Writes the test programs, and returns the Pythons that have qualified names.
fn pythons(sandbox: &Sandbox) -> Vec<String> {
    write(sandbox, "split.py", include_str!("../../../programs/split.py"));
    write(sandbox, "scenes.py", include_str!("../../../programs/scenes.py"));
    let mut pythons = versions(sandbox, DEBIANS, "python", "bin/python3");
    pythons.retain(|it| !it.contains("python-3.9") && !it.contains("python-3.10"));
    pythons.extend((!host::is_emulated()).then(|| in_conda("3.13", "python3")).flatten());
    pythons
}

fn record_scenes(sandbox: &Sandbox, python: &str, scenes: &str) -> String {
    let line = format!("recorder record {FAULTS} --filter '{ONLY_TOUCHED}' -- {python} scenes.py");
    sandbox.run(&format!("{line} {scenes}")).succeeds().stdout
}

#[test]
fn threads_get_their_shares_and_whole_stacks() {
    avoid_stalls();
    let sandbox = sandbox!(Paired);
    for python in pythons(&sandbox) {
        let (rate, tolerance) = if host::is_emulated() { (200, 0.06) } else { (2000, 0.03) };
        let seconds = if host::is_emulated() { 5 } else { 1 };
        sandbox.record(&format!(
            "--runtimes -e cpu-clock -F {rate} -- {python} -S split.py {seconds}"
        ));
        let stacks = Stacks::of(&sandbox, "");
        assert_near(stacks.split(), SPLIT, tolerance, &python);
        let whole =
            stacks.under(&["run (", "burn ("]) + stacks.under(&["<module>", "ten (", "burn ("]);
        assert_eq!(whole, stacks.under(&["burn ("]), "{python}");
        // How soon the first frames can be read depends on when recorder gets a CPU.
        let missing = Stacks::of(&sandbox, "--time 10%-100%").under(&[MISSING]);
        assert!(missing < 0.005 * whole, "{python}: {missing} of {whole}");
        // The other samples are from Python's start-up, which is slow in a VM.
        let share = whole / stacks.under(&[]);
        assert!(share > if host::is_emulated() { 0.5 } else { 0.9 }, "{python}: {share}");
    }
}

/// The kernel remembers that it found no state for the thread, which must not outlive that fact.
#[test]
fn a_native_thread_has_frames_whenever_it_calls_into_python() {
    const PROGRAM: &str = "
import ctypes, threading
for _ in range(20):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
library = ctypes.CDLL('bin/libnative_thread')
def called_back():
    library.work()
library.run(ctypes.CFUNCTYPE(None)(called_back))
";
    let sandbox = sandbox!(Paired);
    write(&sandbox, "native.py", PROGRAM);
    for python in pythons(&sandbox) {
        sandbox.record(&format!("--runtimes -e cpu-clock -F 1000 -- {python} -S native.py"));
        let stacks = Stacks::of(&sandbox, "");
        let through_ctypes = stacks.under(&["take_turns", "ffi_call", "work"]);
        assert!(through_ctypes > 0.3 * stacks.under(&["take_turns"]), "{python}");
        assert_eq!(stacks.under(&["called_back (", "work"]), through_ctypes, "{python}");
    }
}

const ROUNDS: &str = include_str!("../../../programs/rounds.py");

#[test]
fn each_version_is_read_while_it_runs() {
    let sandbox = sandbox!(Paired);
    write(&sandbox, "rounds.py", ROUNDS);
    for python in versions(&sandbox, DEBIANS, "python", "bin/python3") {
        let process = start(&sandbox, &format!("{python} rounds.py thread"));
        assert_rounds(&sandbox, process.pid(), ROUNDS, &python);
    }
}

#[test]
fn a_greenlet_is_whole_and_a_subinterpreter_has_its_callers() {
    let sandbox = sandbox!(Paired);
    write(&sandbox, "rounds.py", ROUNDS);
    for (scene, has_callers) in [("greenlet", false), ("subinterpreter", true)] {
        let process = start(&sandbox, &format!("{DEBIANS} rounds.py {scene}"));
        let stacks = assert_rounds(&sandbox, process.pid(), ROUNDS, scene);
        let under_both =
            stacks.under(&["outside (", "outside (", "serve ("]) / stacks.under(&["serve ("]);
        assert!(
            if has_callers {
                under_both > 0.98
            } else {
                stacks.under(&["Py_RunMain", "serve ("]) == 0.0
            },
            "{scene}"
        );
    }
}

#[test]
fn it_is_found_in_whatever_binary_it_is_and_a_second_copy_does_no_harm() {
    const BUILD: &str = r#"
        echo '#include <Python.h>
              int run(void) { Py_Initialize(); return PyRun_SimpleString("exec(open(\"busy.py\").read())"); }' > embed.c
        echo 'int run(void); int main(void) { return run(); }' > main.c
        cc -c -fPIC -I/usr/include/python3.11 embed.c
        python="embed.o $(echo /usr/lib/python3.11/config-3.11-*/libpython3.11-pic.a) -lm -lz -lexpat"
        cc main.c $python -o lp.solver && strip -o stripped lp.solver
        cc -shared $python -o libplug.so && cc main.c -L. -lplug -Wl,-rpath,$PWD -o host"#;
    let sandbox = sandbox!(Paired);
    let busy =
        "import time\ndef busy():\n for _ in range(8_000_000): pass\ntime.sleep(0.2)\nbusy()";
    write(&sandbox, "busy.py", busy);
    write(
        &sandbox,
        "loads.py",
        &format!(
            "import ctypes, time\ntime.sleep(0.2)\nctypes.CDLL('libpython3.11.so.1.0')\n{busy}"
        ),
    );
    sandbox.run_script("sh -e", BUILD).succeeds();
    for command in ["./lp.solver", "./host", &format!("{DEBIANS} loads.py")] {
        sandbox.record(&format!("--runtimes -F 999 -- {command}"));
        let stacks = Stacks::of(&sandbox, "");
        assert!(stacks.under(&["busy ("]) > 0.6 * stacks.under(&[]), "{command}");
    }
    sandbox.run("recorder record --runtimes -- ./stripped").succeeds().says(&["a stripped Python"]);
    let said = sandbox
        .run(&format!("recorder record --runtimes --off-cpu --wakers -- {DEBIANS} busy.py"))
        .succeeds()
        .stderr;
    assert!(!said.contains("Python's frames"), "{said}");
}

#[test]
fn py_spy_agrees() {
    // py-spy samples by the wall clock, so a thread that waits for a CPU with the GIL gets too much.
    let sandbox = sandbox!(Alone);
    let Some(py_spy) = in_conda("3.13", "py-spy") else { return };
    for python in pythons(&sandbox) {
        let spy = format!(
            "{py_spy} record --gil --nonblocking -r 500 -f raw -o spied -- {python} split.py 2"
        );
        // py-spy can lose the race for its own child's exit status, so it need not succeed.
        let outcome = sandbox.run(&format!("recorder record --runtimes -F 500 -- {spy}"));
        let spied = fs::read_to_string(sandbox.path("spied")).expect(&outcome.stderr);
        assert_near(Stacks::of(&sandbox, "").split(), Stacks::parse(&spied).split(), 0.07, &python);
        fs::remove_file(sandbox.path("spied")).unwrap();
    }
}

#[test]
fn every_way_to_be_called_gives_the_exact_stack() {
    let sandbox = sandbox!(Paired);
    let scenes: [&[&str]; 8] = [
        &["methods (", "Cart.handle ("],
        &["methods (", "Cart.__init__ ("],
        &["generators (", "<locals>.outer (", "<locals>.inner ("],
        &["coroutines (", "Handle._run (asyncio/events.py)", "serve (", "fetch ("],
        &["Thread.run (", "threads.<locals>.<lambda>"],
        &["<module>", "forks ("],
        &["callbacks (", "ffi_call", "qsort", "<locals>.compare ("],
        &["<module>", "λόγος ("],
    ];
    for python in pythons(&sandbox) {
        let names = "methods generators coroutines threads forks callbacks λόγος";
        record_scenes(&sandbox, &python, names);
        let stacks = Stacks::of(&sandbox, "");
        for scene in scenes {
            assert_eq!(stacks.under(&[scene, &["touch ("]].concat()), 100.0, "{python}: {scene:?}");
        }
        assert_eq!([stacks.under(&[]), stacks.under(&["__init__", "__init__"])], [800.0, 0.0]);
        assert_eq!(sandbox.stats().only_event().cut_stacks, [], "{python}");
    }
}

#[test]
fn a_function_in_the_place_of_one_that_was_freed_has_its_own_name() {
    let sandbox = sandbox!(Paired);
    for python in pythons(&sandbox) {
        let addresses: u32 = record_scenes(&sandbox, &python, "reuse").trim().parse().unwrap();
        assert!(addresses < 100, "{python} used {addresses} addresses");
        let stacks = Stacks::of(&sandbox, "");
        for number in 100..600 {
            assert_eq!(stacks.under(&[&format!("made{number} (<string>)")]), 2.0, "{python}");
        }
    }
}

#[test]
fn a_stack_beyond_the_limit_is_cut_and_its_filter_undecided() {
    let sandbox = sandbox!(Paired);
    for python in pythons(&sandbox) {
        record_scenes(&sandbox, &python, "deep too_deep");
        let stacks = Stacks::of(&sandbox, "");
        assert_eq!(
            stacks.under(&[&["deep ("], &["descend ("; 901][..]].concat()),
            100.0,
            "{python}"
        );
        assert_eq!(stacks.under(&[MISSING, "descend (", "touch ("]), 100.0, "{python}");
        sandbox.run("recorder filter 'stack == too_deep' -i perf.data -o kept").succeeds();
        sandbox.run("mv kept perf.data").succeeds();
        let event = sandbox.stats().only_event();
        assert_eq!([event.kept, event.undecided, event.cut("too_deep")], [100; 3], "{python}");
    }
}

#[test]
fn a_stack_term_keeps_what_is_under_a_function() {
    let sandbox = sandbox!(Paired);
    for (python, name) in pythons(&sandbox).iter().zip(["handle", "Cart.handle"].iter().cycle()) {
        let filter = format!("--filter '{ONLY_TOUCHED}, stack == {name}'");
        sandbox.record(&format!("{FAULTS} {filter} -- {python} scenes.py deep methods forks"));
        let (event, stacks) = (sandbox.stats().only_event(), Stacks::of(&sandbox, ""));
        assert_eq!([event.kept, event.undecided], [100, 0], "{python}");
        assert_eq!(stacks.under(&["Cart.handle (", "touch ("]), 100.0);
    }
}

#[test]
fn a_process_that_is_running_in_a_container_is_read() {
    let sandbox = sandbox!(Paired);
    for python in pythons(&sandbox) {
        let program = fs::canonicalize(&python).unwrap();
        let script = format!(
            "mkdir -p own; mount -t tmpfs none own; cp {} own/python
             PYTHONHOME={} exec own/python scenes.py wait methods",
            program.display(),
            program.ancestors().nth(2).unwrap().display()
        );
        write(&sandbox, "enter", &script);
        let mut container = sandbox.spawn("unshare --mount --pid --fork sh -e enter");
        container.read_line();
        let flags = format!("{FAULTS} --filter '{ONLY_TOUCHED}' --descendants");
        let recorder = sandbox.attach(&format!("{flags} -p {}", container.pid()));
        container.finish().succeeds();
        recorder.finish().succeeds();
        assert_eq!(
            Stacks::of(&sandbox, "").under(&["Cart.handle (", "touch ("]),
            100.0,
            "{python}"
        );
    }
}

#[test]
fn names_and_lines_reach_every_view_and_perf_reads_the_file() {
    let sandbox = sandbox!(Paired);
    let source = include_str!("../../../programs/scenes.py");
    let line = 1 + source.lines().position(|it| it.ends_with("# the faults")).unwrap();
    for python in pythons(&sandbox) {
        record_scenes(&sandbox, &python, "methods");
        let script = sandbox.run("recorder script -F ip,sym,srcline").succeeds().stdout;
        assert_eq!(script.matches(&format!("scenes.py:{line}\n")).count(), 200, "{python}");
    }
    sandbox.run("rm scenes.py").succeeds();
    sandbox.run("recorder archive -i perf.data -o archived").succeeds();
    for view in [
        "report --stdio",
        "script --json",
        "export --format svg",
        "export --format firefox",
        "report -i archived",
    ] {
        let shown = sandbox.run(&format!("recorder {view}")).succeeds().stdout;
        assert!(shown.contains("Cart.handle ("), "{view}");
    }
    sandbox.run("recorder export -o out.pb.gz").succeeds();
    sandbox.run("zgrep -aq Cart.handle out.pb.gz").succeeds();
    sandbox.run("recorder annotate handle").exits_with(1);
    for perf in sandbox.perfs() {
        assert_eq!(sandbox.perf_on_filtered(perf, "script -G -F ip").lines().count(), 200);
    }
}

#[test]
fn each_part_and_snapshot_has_its_own_names() {
    let sandbox = sandbox!(Paired);
    let Some(python) = pythons(&sandbox).pop() else { return };
    for flags in ["--switch-output=300ms --aggregate=100ms", "--overwrite=256K"] {
        sandbox
            .run(&format!("recorder record --runtimes {flags} -- {python} split.py 1"))
            .succeeds();
        let files = sandbox.run("sh -c 'ls perf.data*'").stdout;
        let file = files.lines().nth(1).unwrap_or("perf.data");
        let stacks = Stacks::of(&sandbox, &format!("-i {file}"));
        assert!(stacks.under(&["burn ("]) > 0.8 * stacks.under(&[]), "{flags}");
        sandbox.run("sh -c 'rm perf.data*'").succeeds();
    }
}

#[test]
fn a_web_service_shows_its_python_its_c_and_its_waits() {
    let sandbox = sandbox!();
    write(&sandbox, "service.py", include_str!("../../../programs/service.py"));
    for python in pythons(&sandbox).iter().step_by(4) {
        let mut service = sandbox.spawn(&format!("{python} service.py"));
        let client = format!("{python} service.py {} 20", service.read_line());
        let line = format!("recorder flamegraph --wall -p {} -- {client}", service.pid());
        sandbox.run(&line).succeeds();
        let stacks = Stacks::of(&sandbox, "");
        let parts =
            [&["render ("][..], &["pack (", "deflate"], &["ask_backend (", "recv", "[sleeping]"]];
        let shares = parts.map(|part| stacks.under(&[&["Shop.do_GET ("], part].concat()));
        assert_near(shares.map(|it| it / stacks.under(&["do_GET"])), [0.2, 0.2, 0.6], 0.07, python);
        // The main thread sleeps throughout the recording, and must still appear.
        assert!(stacks.under(&["<module> (", "read", "[sleeping]"]) > 0.0, "{python}");
        let picture = fs::read_to_string(sandbox.path("flamegraph.svg")).unwrap();
        assert!(picture.contains("Shop.do_GET (") && picture.contains(">runtime<"));
    }
}

#[test]
fn top_shows_the_function_that_is_interpreted() {
    let sandbox = sandbox!(Paired);
    let Some(python) = pythons(&sandbox).pop() else { return };
    let workload = sandbox.spawn(&format!("{python} split.py 100"));
    let mut top = sandbox.spawn(&format!("recorder top --stdio --runtimes -p {}", workload.pid()));
    while !top.read_line().contains("burn (") {}
}

#[test]
fn what_cannot_be_read_gets_native_frames_and_one_note() {
    let sandbox = sandbox!(Paired);
    let known = pythons(&sandbox).pop();
    let cases = [
        (in_conda("3.14t", "python3"), "", "this build of Python 3.14"),
        (known, "-g", "only with the whole stacks"),
    ];
    for (python, flags, note) in cases {
        let Some(python) = python else { continue };
        let twice = format!("sh -c '{python} split.py 0.1; {python} split.py 0.1'");
        let outcome = sandbox.run(&format!("recorder flamegraph {flags} -- {twice}")).succeeds();
        assert_eq!(outcome.stderr.matches(note).count(), 1, "{outcome:?}");
        let stacks = Stacks::of(&sandbox, "");
        assert!(stacks.under(&["_PyEval_EvalFrameDefault"]) > 0.0, "{python}");
        assert_eq!(stacks.under(&[".py)"]) + stacks.under(&[MISSING]), 0.0, "{python}");
    }
}
