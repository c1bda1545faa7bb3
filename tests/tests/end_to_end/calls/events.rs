//! Probes as events.

use super::*;

#[test]
fn each_hit_is_a_sample_with_its_whole_stack() {
    let sandbox = sandbox!();
    let probes = [
        ("uprobe:requests:slow_path", "handle", ";serve;handle;slow_path", SLOW_CALLS),
        ("uprobe:bin/requests:handle", "handle", ";serve;handle", CALLS),
        ("sdt_shop:order__done", "handle_marked", ";serve;handle_marked", CALLS),
    ];
    for (probe, handler, ending, hits) in probes {
        for flags in ["-g", "--call-graph dwarf", "--aggregate --call-graph dwarf"] {
            sandbox
                .run(&format!("recorder record -e {probe} {flags} -- requests {handler}"))
                .succeeds();
            let (event, stacks) = (sandbox.stats().only_event(), folded(&sandbox, ""));
            assert_eq!(
                (&event.name[..], event.kept + event.lost),
                (probe, hits),
                "{flags}: {event:?}"
            );
            assert!(
                event.lost < 4 && stacks.iter().all(|it| it.0.ends_with(ending)),
                "{flags}: {stacks:?}"
            );
            event.assert_balanced();
        }
    }
}

#[test]
fn the_kernel_filters_the_hits_and_perf_reads_the_rest() {
    let sandbox = sandbox!();
    sandbox.run("recorder record -e uprobe:libc:usleep --filter 'stack == slow_path' -g -- requests handle").succeeds();
    let event = sandbox.stats().only_event();
    assert_eq!((event.kept, event.count), (SLOW_CALLS, Some(CALLS + SLOW_CALLS)), "{event:?}");
    for perf in sandbox.perfs() {
        let script = sandbox.perf_on_filtered(perf, "script -F event,ip,sym");
        assert_eq!(
            [script.matches("uprobe:libc:usleep").count(), script.matches("slow_path").count()],
            [16; 2]
        );
    }
    sandbox
        .run("recorder record -e uprobe:libc:usleep --filter 'uid > 0' -g -- requests handle")
        .succeeds();
    assert_eq!(sandbox.stats().only_event().filtered_in_kernel, CALLS + SLOW_CALLS);
}

#[test]
fn a_probe_takes_only_the_named_thread_and_only_hits_in_slow_calls() {
    let sandbox = sandbox!();
    sandbox.record(&format!("-e uprobe:libc:usleep --calls handle {SLOW} -- requests handle"));
    assert_eq!(sandbox.stats().only_event().kept, SLOW_CALLS);

    let mut process = waiting(&sandbox, "requests handle");
    let recorder = sandbox
        .attach(&format!("-e uprobe:libc:usleep,uprobe:libc:pthread_join -t {}", process.pid()));
    process.send_line();
    process.read_line();
    recorder.finish().succeeds();
    assert_eq!(
        Vec::from_iter(sandbox.stats().events.iter().map(|it| it.count)),
        [Some(0), Some(8)]
    );
}

#[test]
fn list_shows_a_binarys_probes_and_bad_ones_are_refused() {
    let sandbox = sandbox!();
    let listed = sandbox.run("recorder list bin/requests").succeeds().stdout;
    let names = Vec::from_iter(listed.lines().filter_map(|line| line.split_whitespace().next()));
    assert_eq!(names, ["sdt_shop:order__done", "sdt_shop:order__start"]);
    let refusals = [
        ("list bin/spin", "no USDT probes"),
        ("list /etc/passwd", "no program or library"),
        ("record -e uprobe:requests:handel -- true", "`handle`"),
        ("record -e uprobe:requests -- true", "uprobe:BINARY:FUNCTION"),
        ("record -e uprobe:nothing:f -- true", "no `nothing`"),
        ("record -e uretprobe:requests:handle -- true", "--calls"),
        ("record -e uprobe:requests:handle -c 5 -- true", "every hit"),
        ("record -e uprobe:requests:handle -d -- true", "no `addr`"),
        ("record -e uprobe:requests:handle --filter 'addr > 1' -- true", "no `addr`"),
    ];
    for (line, phrase) in refusals {
        sandbox.run(&format!("recorder {line}")).exits_with(1).says(&[phrase]);
    }
}

#[test]
fn a_probe_with_a_semaphore_fires_whichever_linker_made_the_command() {
    let sandbox = sandbox!(Paired);
    for linker in ["lld", "mold"].into_iter().filter(|it| sandbox.has_program(&format!("ld.{it}")))
    {
        build(&sandbox, &format!("cc -fuse-ld={linker}"));
        sandbox.record("-e sdt_shop:order__start -- ./built handle_marked");
        assert_eq!(sandbox.stats().only_event().kept, CALLS, "{linker}");
    }
}

#[test]
fn a_go_function_that_grows_its_stack_is_hit_once_for_each_call() {
    let sandbox = sandbox!(Paired);
    if sandbox.has_program("go") {
        let source = include_str!("../../../programs/grows_stack.go");
        fs::write(sandbox.path("main.go"), source).unwrap();
        sandbox.run("go build -o built main.go").succeeds();
        sandbox.record("-e uprobe:./built:main.roomy -- ./built");
        assert_eq!(sandbox.stats().only_event().count, Some(500));
    }
}
