//! The subcommands and flags of perf 6.12 that recorder lacks, and what to use instead.

/// Pairs of space-separated names and the advice for them. Empty advice means "use perf".
type Entries = &'static [(&'static str, &'static str)];

const COMMANDS: Entries = &[
    ("version", "use `recorder --version`"),
    ("check", "use `recorder doctor`"),
    ("buildid-cache", "recordings carry their names, and `recorder archive` adds lines and code"),
    ("data", "use `recorder export` or `recorder script --json`"),
    (
        "inject",
        "`recorder filter`, `archive` and `repair` rewrite a recording; for the rest use perf",
    ),
    ("mem", "use `recorder record -d -W -e mem-loads:P`, or perf"),
    ("daemon", "use `recorder record --switch-output` or `--overwrite`"),
    (
        "probe",
        "`recorder record -e uprobe:BINARY:FUNCTION` needs no such step; for the rest use perf",
    ),
    (
        "stat trace c2c sched lock kmem kvm kwork timechart ftrace iostat kallsyms bench config test",
        "",
    ),
];

const QUIET: &str = "it prints nothing but its result and warnings, so drop it";
const BUILT_IN: &str = "recorder has its own reader and disassembler, so drop it";
const BY_DEFAULT: &str = "recorder always does that, so drop it";

/// The flags that several of perf's reporting commands share.
const SHARED_FLAGS: Entries = &[
    ("-v --verbose -q --quiet", QUIET),
    ("--addr2line --objdump", BUILT_IN),
    ("--demangle --demangle-kernel --skip-empty --skip-missing", BY_DEFAULT),
    (
        "-D --dump-raw-trace -M --disassembler-style --asm-raw --full-source-path \
         --group --group-sort-idx --ignore-callees --ignore-vmlinux --itrace --percent-type --prefix \
         --prefix-strip --raw-trace --show-on-off-events --source --stdio-color --stitch-lbr \
         --switch-off --switch-on --no-demangle --no-source",
        "",
    ),
];

/// The entries for each subcommand. A later list overrides an earlier list.
const FLAGS: [(&str, &[Entries]); 9] = [
    (
        "record",
        &[&[
            (
                "--buildid-all --buildid-mmap --timestamp-boundary --tail-synthesize --synth",
                "recorder describes all that it samples, so drop it",
            ),
            ("-R --raw-samples", "tracepoints always have their raw fields, so drop it"),
            ("--exclude-perf", "use --filter 'comm !~ \"recorder*\"'"),
            ("--running-time", "the ledger always has those times, so drop it"),
            ("--timestamp-filename", "use --switch-output"),
            (
                "--switch-output-event",
                "use --switch-output=signal, or `snapshot` through --control",
            ),
            ("--per-thread", "use -t or -i"),
            ("--setup-filter", "grant CAP_BPF and CAP_PERFMON instead; `recorder doctor` says how"),
            ("--vmlinux --debuginfod", "give it to the command that reads the recording"),
            ("--kcore", "use `recorder archive` afterwards"),
            (
                "--threads --affinity --num-thread-synthesize --proc-map-timeout --mmap-flush --no-buffering",
                "recorder chooses that itself, so drop it",
            ),
            ("-r --realtime", "run recorder under chrt"),
            (
                "-b --branch-any -j --branch-filter -n --no-samples -S --snapshot -s --stat --aux-sample --namespaces --strict-freq",
                "",
            ),
        ]],
    ),
    (
        "report",
        &[
            SHARED_FLAGS,
            &[
                ("-C --cpu", "use --filter 'cpu in {0, 1}'"),
                ("--symbol-filter", "use --filter 'sym ~ \"*NAME*\"'"),
                ("-p --parent -x --exclude-other", "use --filter 'stack == NAME'"),
                ("-F --fields", "use --sort, -n and --json"),
                ("--show-total-period", "--json has the periods"),
                (
                    "--percentage",
                    "shares are of the whole event with --comms, --dsos and --symbols, and of what is left with --filter",
                ),
                ("--tasks --mmaps", "use `recorder script --show-task-events --show-mmap-events`"),
                ("-T --threads", "use --sort tid"),
                ("-I --show-info", "use --header"),
                ("--no-group --no-branch-stack", BY_DEFAULT),
                (
                    "-b --branch-stack -m --modules -w --column-widths --branch-history --disable-order --max-stack --mem-mode --ns --pretty --samples --show-cpu-utilization --show-ref-call-graph --socket-filter --total-cycles --gtk",
                    "",
                ),
            ],
        ],
    ),
    (
        "script",
        &[
            SHARED_FLAGS,
            &[
                ("-C --cpu", "use --filter 'cpu in {0, 1}'"),
                ("-S --symbols", "use --filter 'sym in {a, b}'"),
                ("--dsos", "use --filter 'dso in {a, b}'"),
                ("--addr-range", "use --filter 'ip in {START..END}'"),
                (
                    "-s --script -g --gen-script -l --list --dlfilter --dlarg --list-dlfilters",
                    "feed --json to your script, or use perf",
                ),
                ("--header-only -I --show-info", "use `recorder report --header-only`"),
                (
                    "-a --all-cpus -d --debug-mode -L --Latency --call-ret-trace --call-trace --deltatime --dump-unsorted-raw-trace --graph-function --guest-code --guestkallsyms --guestmodules --guestmount --guestvmlinux --insn-trace --max-blocks --per-event-dump --reltime --show-kernel-path --show-text-poke-events --stop-bt --xed",
                    "",
                ),
            ],
        ],
    ),
    (
        "top",
        &[
            SHARED_FLAGS,
            &[
                ("-K --hide_kernel_symbols", "use --all-user"),
                ("-U --hide_user_symbols", "use --all-kernel"),
                ("--comms --dsos --symbols", "use --filter with `comm`, `dso` or `sym`"),
                ("-z --zero", "press z"),
                ("--children --no-children -s --sort", "press s to sort with callees or without"),
                ("--tui --no-bpf-event", BY_DEFAULT),
                ("--sym-annotate", "press a on the function"),
                (
                    "-b --branch-any --dump-symtab -f --count-filter -H --hierarchy -j --branch-filter -k --vmlinux -n --show-nr-samples -r --realtime -w --column-widths --all-cgroups --branch-history --fields --force --kallsyms --max-stack --namespaces --num-thread-synthesize --overwrite --percent-limit --percentage --proc-map-timeout --show-total-period",
                    "",
                ),
            ],
        ],
    ),
    (
        "annotate",
        &[
            SHARED_FLAGS,
            &[
                ("-C --cpu", "use --filter 'cpu in {0, 1}'"),
                ("-l --print-line --stdio2", BY_DEFAULT),
                ("-n --show-nr-samples --show-total-period", "--json has the samples and periods"),
                ("--tui", "press a in `recorder report`"),
                (
                    "-m --modules -P --full-paths --data-type --insn-stat --percent-limit --type-stat --gtk",
                    "",
                ),
            ],
        ],
    ),
    (
        "diff",
        &[
            SHARED_FLAGS,
            &[
                ("-C --comms -d --dsos -S --symbols --cpu --pid --tid", "use --filter"),
                ("-p --period -t --field-separator", "use --json"),
                (
                    "-b --baseline-only -c --compute -F --formula -m --modules --order --cycles-hist --percentage --stream",
                    "",
                ),
            ],
        ],
    ),
    (
        "list",
        &[&[
            ("-j", "use --json"),
            ("-o --output", "redirect its output"),
            ("-d --desc --no-desc -v --long-desc --debug --deprecated --details --unit", ""),
        ]],
    ),
    ("evlist", &[&[("--trace-fields", "`recorder script --json` has the fields of a tracepoint")]]),
    ("buildid-list", &[&[("-m --kernel-maps -v --verbose", "")]]),
];

fn advice(entries: Entries, name: &str) -> Option<&'static str> {
    let (_, advice) =
        entries.iter().find(|(names, _)| names.split(' ').any(|known| known == name))?;
    Some(if advice.is_empty() { "recorder does not do that, so use perf for it" } else { advice })
}

pub fn advice_for_subcommand(subcommand: &str) -> Option<String> {
    advice(COMMANDS, subcommand).map(|advice| format!("`{subcommand}` is perf's: {advice}"))
}

pub fn advice_for_flag(subcommand: &str, flag: &str) -> Option<String> {
    let (_, lists) = FLAGS.iter().find(|(known, _)| *known == subcommand)?;
    let advice = lists.iter().rev().find_map(|entries| advice(entries, flag))?;
    Some(format!("`{subcommand} {flag}` is perf's: {advice}"))
}

/// Every flag in the table, as a pair of subcommand and flag.
#[cfg(test)]
pub fn flags() -> impl Iterator<Item = (&'static str, &'static str)> {
    FLAGS.into_iter().flat_map(|(subcommand, lists)| {
        let names = lists.iter().copied().flatten().flat_map(|(names, _)| names.split(' '));
        names.map(move |flag| (subcommand, flag))
    })
}
