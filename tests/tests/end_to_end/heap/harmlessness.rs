//! Programs work under the sampler as they do without, and nothing is left behind.

use recorder_tests::process::{Signal, wait_until};

use super::*;

fn has_sampler_file(sandbox: &Sandbox) -> bool {
    let mut entries = fs::read_dir(sandbox.path("")).unwrap().flatten();
    entries.any(|it| it.file_name().to_string_lossy().starts_with("recorder-"))
}

#[test]
fn through_forks_threads_execs_and_signals() {
    let sandbox = sandbox!();
    sandbox.record("--heap --alloc-interval 256K -- allocations storm 20");
    assert!(under(&folded(&sandbox, "-e alloc"), "keep_busy") > 100 * MIB);
    let heap = sandbox.run("recorder export --format folded").stdout;
    assert_eq!(under(&heap, "keep_busy"), 0, "{heap}");
    assert!(!has_sampler_file(&sandbox));
}

#[test]
fn the_file_lasts_while_a_process_needs_it_even_if_recorder_is_killed() {
    let sandbox = sandbox!();
    fs::write(sandbox.path("daemon"), "echo; while [ ! -e stop ]; do sleep 0.02; done 2> errors")
        .unwrap();
    for signal in [None, Some(Signal::KILL)] {
        let _ = fs::remove_file(sandbox.path("stop"));
        let command = "sh -c 'setsid timeout 100 sh daemon & exec > /dev/null; read line'";
        let mut recorder = sandbox.spawn(&format!("recorder record --allocs -- {command}"));
        recorder.read_line();
        signal.inspect(|&signal| recorder.signal(signal));
        recorder.send_line();
        wait_until("recorder has ended", || recorder.has_exited());
        assert!(has_sampler_file(&sandbox));
        fs::write(sandbox.path("stop"), "").unwrap();
        wait_until("the file is gone", || !has_sampler_file(&sandbox));
        assert_eq!(fs::read_to_string(sandbox.path("errors")).unwrap(), "");
    }
}

#[test]
fn a_program_with_a_sanitizer_or_with_a_late_cpp_library_runs() {
    let sandbox = sandbox!();
    if !sandbox.has_program("g++") {
        return;
    }
    build(&sandbox, "cc -fsanitize=address");
    let line = format!("env ASAN_OPTIONS=detect_leaks=0 recorder record {EXACT} -- ./built busy 4");
    assert_answers(&sandbox, &sandbox.run(&line).succeeds().stdout, 1, "sanitized");

    fs::write(sandbox.path("late.cpp"), include_str!("../../../programs/containers.cpp")).unwrap();
    let loader = "#include <dlfcn.h>\nint main(int n, char **words) {\n\
        return ((int (*)(int, char **))dlsym(dlopen(\"./late.so\", RTLD_NOW), \"main\"))(n, words); }";
    fs::write(sandbox.path("loader.c"), loader).unwrap();
    sandbox.run("g++ -O2 -std=c++17 -shared -fPIC -o late.so late.cpp").succeeds();
    sandbox.run("cc -o loader loader.c").succeeds();
    check_command(&sandbox, 1, "./loader 10");

    fs::write(sandbox.path("own.cpp"), OWN_OPERATORS).unwrap();
    sandbox.run("g++ -O1 -shared -fPIC -o late.so own.cpp").succeeds();
    sandbox.run("g++ -O1 -o own own.cpp").succeeds();
    for command in ["./loader", "./own"] {
        check_command(&sandbox, 1, command);
    }
}

/// Replaces two of the operators by ones that put a header before each block, and relies on that.
const OWN_OPERATORS: &str = r#"
    #include <cstdio>
    #include <cstdlib>
    #include <new>
    void *operator new(size_t size) { auto *p = (size_t *)malloc(size + 16); *p = size; return p + 2; }
    void operator delete(void *block) noexcept { free((size_t *)block - 2); }
    extern "C" __attribute__((noinline)) bool has_headers() {
        void *volatile blocks[] = {operator new(100), operator new(100, std::nothrow)};
        operator delete(blocks[1]);
        return ((size_t *)blocks[0])[-2] == 100;
    }
    int main() { return !has_headers() || puts("has_headers 232 116") < 0; }"#;

#[test]
fn a_python_without_the_gil_starts() {
    let sandbox = sandbox!(Paired);
    let Ok(folder) = std::env::var("RECORDER_PYTHONS") else {
        return recorder_tests::host::skip("needs conda-forge's Pythons: run `cargo xtask test`");
    };
    sandbox.record(&format!("--heap -- sh -c '{folder}/3.14t/bin/python3 -c pass'"));
}

/// Runs a script with recorder and without, and compares what it prints.
#[track_caller]
fn assert_same_results(sandbox: &Sandbox, script: &str, allocates_in: &str) {
    let alone = sandbox.run_script("sh -e", script).succeeds().stdout;
    let recorded =
        sandbox.run_script("recorder record --heap --alloc-interval 64K -- sh -e", script);
    let recorded = recorded.succeeds();
    assert!(!alone.is_empty() && !recorded.stderr.contains("LD_PRELOAD cannot"), "{recorded:?}");
    assert_eq!(recorded.stdout, alone);
    let stacks = folded(sandbox, "-e alloc");
    assert!(under(&stacks, allocates_in) > 0 && !stacks.contains("recorder_sampler"), "{stacks}");
}

#[test]
fn postgresql_gives_the_same_results() {
    let sandbox = sandbox!();
    if !sandbox.has_program("pg_lsclusters") {
        return;
    }
    sandbox.run("chown nobody .").succeeds();
    let script = r#"
        PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -1):$PATH
        run() { setpriv --reuid=nobody --clear-groups --regid=65534 env PGHOST=$PWD "$@"; }
        [ -e data ] || run initdb --no-sync data > /dev/null
        run pg_ctl -s -D data -l log -o "-h '' -k $PWD" start
        trap 'run pg_ctl -s -D data stop' EXIT
        run pgbench -i -q postgres 2> /dev/null
        run pgbench -t 200 --random-seed=1 postgres > /dev/null
        run psql -At postgres -c "SET work_mem = '64MB'" -c \
            "SELECT md5(string_agg(aid || ':' || abalance, ',' ORDER BY abalance, aid)) FROM pgbench_accounts""#;
    assert_same_results(&sandbox, script, "PostgresMain");
}

#[test]
fn nginx_gives_the_same_results() {
    let sandbox = sandbox!();
    if !sandbox.has_program("nginx") {
        return;
    }
    sandbox.open_to_all(&[]);
    let config = format!(
        "pid pid; worker_processes 2; events {{}} http {{ access_log off; gzip on; gzip_types *;
         gzip_http_version 1.0; server {{ listen unix:{0}/socket; root {0}; }} }}",
        sandbox.path("").display()
    );
    fs::write(sandbox.path("nginx.conf"), config).unwrap();
    let script = r#"
        seq 20000 > numbers
        nginx -p . -c nginx.conf -e log
        trap 'kill $(cat pid); while [ -e pid ]; do sleep 0.01; done' EXIT
        fetch() { curl -sS -H 'Accept-Encoding: gzip' --unix-socket socket 'http://localhost/numbers?[1-20]' | md5sum; }
        fetch; kill -HUP $(cat pid); fetch"#;
    assert_same_results(&sandbox, script, "ngx_http_output_filter");
}
