//! Ruby, already running.

use recorder_tests::process::wait_until;
use recorder_tests::sandbox;

use super::*;

const SOURCE: &str = include_str!("../../../programs/rounds.rb");

fn rubies(sandbox: &Sandbox) -> Vec<String> {
    write(sandbox, "rounds.rb", SOURCE);
    versions(sandbox, "ruby3.1", "ruby", "bin/ruby")
}

#[test]
fn methods_get_their_shares_and_whole_stacks() {
    let sandbox = sandbox!(Paired);
    for ruby in rubies(&sandbox) {
        let process = start(&sandbox, &format!("{ruby} --disable-gems rounds.rb"));
        let stacks = assert_rounds(&sandbox, process.pid(), SOURCE, &ruby);
        let nested = [
            "ruby_run_node",
            "<main> (rounds.rb)",
            "block in serve (",
            "burn (",
            "block in burn (",
        ];
        assert!(stacks.under(&nested) > 0.1 * stacks.under(&[]), "{ruby}");
    }
}

#[test]
fn so_do_those_of_threads_and_fibers() {
    let sandbox = sandbox!(Paired);
    for ruby in rubies(&sandbox) {
        for scene in ["thread", "fiber"] {
            let process = start(&sandbox, &format!("{ruby} --disable-gems rounds.rb {scene}"));
            assert_rounds(&sandbox, process.pid(), SOURCE, &format!("{ruby} {scene}"));
        }
    }
}

#[test]
fn a_long_method_has_each_line_and_a_blocked_thread_its_frames() {
    let sandbox = sandbox!(Paired);
    let source = format!(
        "def idle(x)\n{}  puts; $stdout.flush; sleep\nend\nThread.new {{ idle(0) }}.join",
        "  x += 1\n".repeat(150)
    );
    write(&sandbox, "long.rb", &source);
    for ruby in rubies(&sandbox) {
        let process = start(&sandbox, &format!("{ruby} --disable-gems long.rb"));
        wait_until("both threads sleep", || {
            process.thread_status("State").iter().all(|it| it.starts_with('S'))
        });
        sandbox.record(&format!("--runtimes --off-cpu -p {} --duration 100ms", process.pid()));
        let script = sandbox.run("recorder script -F ip,sym,srcline").succeeds().stdout;
        assert_eq!(sandbox.stats().events[1].cut_stacks, [], "{ruby}");
        assert!(script.contains("idle (long.rb)\n  long.rb:152\n"), "{ruby}: {script}");
    }
}

#[test]
fn a_stripped_build_with_an_allocator_in_front_is_read() {
    let sandbox = sandbox!(Paired);
    let Some(ruby) = rubies(&sandbox).into_iter().max_by_key(|it| it.contains("ruby-3.4")) else {
        return;
    };
    let script = format!(
        "library=$(ldd $(command -v {ruby}) | awk '/libruby/ {{ print $3 }}'); strip -o stripped.so $library"
    );
    sandbox.run_script("sh -e", &script).succeeds();
    let process = start(
        &sandbox,
        &format!("env LD_PRELOAD=libjemalloc.so.2:./stripped.so {ruby} --disable-gems rounds.rb"),
    );
    assert_rounds(&sandbox, process.pid(), SOURCE, &ruby);
}

#[test]
fn under_yjit_no_caller_is_skipped() {
    let sandbox = sandbox!(Paired);
    let has_yjit =
        |ruby: &String| sandbox.run(&format!("{ruby} --yjit -v")).stdout.contains("+YJIT");
    for ruby in rubies(&sandbox).into_iter().filter(has_yjit) {
        let process = start(&sandbox, &format!("{ruby} --disable-gems --yjit rounds.rb"));
        sandbox.record(&format!(
            "--runtimes -F 1999 --filter 'stack == thirty' -p {} --duration 1",
            process.pid()
        ));
        let (event, stacks) = (sandbox.stats().only_event(), Stacks::of(&sandbox, ""));
        assert!(
            event.cut("no_unwind_info") * 50 < event.kept && event.undecided * 20 < event.kept,
            "{ruby}: {event:?}"
        );
        assert!(
            stacks.under(&["ruby_run_node", "<main>", "serve", "thirty"])
                > 0.95 * stacks.under(&[]),
            "{ruby}"
        );
        assert!(
            (0.25..0.35).contains(&(event.kept as f64 / (event.kept + event.filtered) as f64)),
            "{ruby}: {event:?}"
        );
    }
}
