//! The flame graph, as a browser shows it.

use std::collections::BTreeSet;

use recorder_tests::browser::{Browser, Engine};
use recorder_tests::faults::KEEP_WANTED;
use recorder_tests::sandbox;
use serde_json::json;

use super::super::builder::{
    KERNEL_FRAMES, KERNEL_TEXT, MAIN, NAMES, Recording, Sample, USER_FRAMES, WORK,
};
use super::{folded, hostile, read, record_faults, record_wanted_faults, save_awkward_names};

const FRAMES: &str = "[...document.querySelectorAll('#frames > g')]";
const NAME: &str = r"(frame => frame.querySelector('title').textContent.replace(/ \([^(]*$/, ''))";

fn search_and_zoom(engine: Engine) {
    let sandbox = sandbox!();
    let long = save_awkward_names(&sandbox);
    sandbox.run("recorder export -o names.svg").succeeds();
    record_faults(&sandbox);
    sandbox.run("recorder export -o flame.svg").succeeds();
    let Some(picture) = Browser::start(&sandbox, engine) else { return };
    let search = |text| {
        picture.type_into("search", text);
        picture.text_of("matched")
    };
    picture.load("names.svg");
    assert_eq!(search("Matrix::operator+"), "10.0% of the graph matches: Matrix::operator+.");
    assert_eq!(search("drop<[u8; 4]> 2"), "10.0% of the graph matches: drop<[u8; 4]> 2.");
    assert_eq!([search("samples"), search("[io]")], ["No name matches."; 2]);
    assert!(search("push_back").starts_with("20.0%"));
    assert_eq!(
        picture.read(&format!("{FRAMES}.every(it => it.firstChild.textContent.length < 400)")),
        true
    );
    picture.click(picture.middle_of("document.querySelector('.match rect')"));
    assert_eq!(picture.text("byId('name').value"), long);

    picture.load("flame.svg");
    assert_eq!(search("touch_wanted"), "25.0% of the graph matches: touch_wanted.");
    let wanted = "document.querySelector('.match rect')";
    let width = || picture.read(&format!("parseFloat({wanted}.getAttribute('width'))"));
    assert_eq!(width(), 12.5);
    picture.click(picture.middle_of(wanted));
    for _ in 0..2 {
        assert_eq!(width(), 100);
        assert_eq!(picture.text_of("matched"), "100.0% of the zoomed box matches: touch_wanted.");
        picture.reload();
    }
    picture.back();
    assert_eq!(width(), 12.5);
}

#[test]
fn a_search_and_a_zoom_work_in_chromium() {
    search_and_zoom(Engine::Chromium);
}

#[test]
fn a_search_and_a_zoom_work_in_firefox() {
    search_and_zoom(Engine::Firefox);
}

#[test]
fn it_opens_on_the_graph_and_its_search_however_deep_a_rare_stack_is() {
    let sandbox = sandbox!();
    let mut recording = Recording::default().with_names(&sandbox);
    (0..2000).for_each(|_| recording.sample(Sample::at(1, &[WORK, MAIN])));
    recording.sample(Sample::at(1, &[MAIN; 120]));
    recording.save(&sandbox);
    sandbox.run(&format!("recorder export {NAMES} -o flame.svg")).succeeds();
    let Some(picture) = Browser::open(&sandbox, "flame.svg") else { return };
    let work = format!("{FRAMES}.find(it => {NAME}(it) == 'work')");
    let is_seen = "it => (area => area.top > 0 && area.bottom < 300 && area.width > 100)(it.getBoundingClientRect())";
    assert_eq!(
        picture.read(&format!("[{work}, byId('search')].map({is_seen})")),
        json!([true, true])
    );
}

#[test]
fn a_search_does_not_count_a_wakers_frames_as_the_threads() {
    let sandbox = sandbox!();
    sandbox.run("recorder flamegraph --off-cpu --wakers -- shop 100").succeeds();
    let Some(picture) = Browser::open(&sandbox, "flamegraph.svg") else { return };
    picture.type_into("search", "futex_wake");
    let said = picture.text_of("matched");
    let of_wakers = said.split_once("leaves out wakers: ").unwrap_or_else(|| panic!("{said}")).1;
    let share = |text: &str| {
        text.split('%').next().unwrap().trim_start_matches("At least ").parse().unwrap_or(0.0)
    };
    let stacks = folded(&sandbox, "--event offcpu-time");
    let is_own = |stack: &str| stack.split(";[woken by").next().unwrap().contains("futex_wake");
    let own: u64 = stacks.iter().filter(|it| is_own(it.0)).map(|it| it.1).sum();
    let expected = 100.0 * own as f64 / stacks.values().sum::<u64>() as f64;
    assert!(share(of_wakers) > 1.0 && (share(&said) - expected).abs() < 0.2, "{expected}: {said}");
}

#[test]
fn the_title_has_the_recordings_duration_and_a_range_has_its_own_figures() {
    let sandbox = sandbox!();
    sandbox.record(&format!("{KEEP_WANTED} -g -- sh -c 'sleep 1; faults 100 300'"));
    let title = |flags: &str| {
        let picture =
            sandbox.run(&format!("recorder export --format svg {flags}")).succeeds().stdout;
        let head =
            picture.split_once("<g id=\"legend\"").unwrap().0.split_once("id=\"title\"").unwrap().1;
        (
            head.split_once("</text>").unwrap().0.rsplit(' ').next().unwrap().to_owned(),
            head.to_owned(),
        )
    };
    let (length, _) = title("");
    assert!(
        length.strip_suffix('s').and_then(|it| it.parse().ok()).is_some_and(|it: f64| it >= 1.0),
        "{length}"
    );
    let times = sandbox.run("recorder script -G -F time --ns").succeeds().stdout;
    let times = Vec::from_iter(times.lines().map(|line| line.trim().trim_end_matches(':')));
    let (length, head) = title(&format!("--time {},{}", times[10], times[29]));
    assert!(head.contains("page-faults: 20 samples from ") && !head.contains("kept"), "{head}");
    assert!(length.ends_with("us") || length.ends_with("ms"), "{length}");
}

#[test]
fn hostile_names_run_no_script() {
    let sandbox = sandbox!();
    hostile::save_recording(&sandbox);
    sandbox
        .run(r#"recorder export -o flame.svg --filter 'sym != "<script>top.ran=2</script>"'"#)
        .succeeds();
    let Some(picture) = Browser::open(&sandbox, "flame.svg") else { return };
    let names = picture.read(&format!("{FRAMES}.map({NAME})"));
    let names = names.as_array().unwrap();
    let middle = |index| picture.middle_of(&format!("{FRAMES}[{index}].querySelector('rect')"));
    let unzoom = "document.getElementById('unzoom')";
    for index in 0..names.len() {
        picture.click(middle(index));
        picture.click(picture.middle_of(unzoom));
    }
    let seen = picture.read("['ran' in window, document.querySelectorAll('script').length]");
    assert_eq!(seen, json!([false, 1]));
    // The three other frames are `all`, the command and `main`.
    assert_eq!(names.len(), hostile::NAMES.len() + 3, "{names:?}");
    for (_, shown) in hostile::NAMES {
        assert!(names.contains(&shown.into()), "no {shown} in {names:?}");
    }
}

#[test]
fn the_subtitle_states_the_filter_and_what_it_dropped() {
    let sandbox = sandbox!();
    record_wanted_faults(&sandbox);
    sandbox.run("recorder export -o flame.svg").succeeds();
    let picture = read(&sandbox, "flame.svg");
    let subtitle =
        picture.split_once("id=\"subtitle\"").unwrap().1.split_once("</text>").unwrap().0;
    let filtered = sandbox.stats().only_event().filtered;
    assert!(
        subtitle.contains(&format!("200 samples kept, {filtered} filtered, 0 lost")),
        "{subtitle}"
    );
    assert!(subtitle.contains("addr &gt;= 0x200000000000"), "{subtitle}");
}

#[test]
fn kernel_frames_are_blue_and_user_frames_orange() {
    let sandbox = sandbox!();
    let mut recording = Recording::default().with_names(&sandbox);
    recording.sample(Sample::at(1, &[KERNEL_FRAMES, KERNEL_TEXT + 0x110, USER_FRAMES, MAIN]));
    recording.save(&sandbox);
    sandbox.run(&format!("recorder export {NAMES} -o flame.svg")).succeeds();
    let picture = read(&sandbox, "flame.svg");
    let is_blue = |name: &&str| {
        let frame = picture.split_once(&format!("<title>{name} (")).unwrap().1;
        let colour = frame.split_once("rgb(").unwrap().1.split_once(')').unwrap().0;
        let parts: Vec<u8> = colour.split(',').map(|part| part.parse().unwrap()).collect();
        parts[2] > parts[0]
    };
    let blue: BTreeSet<_> = ["main", "handle_fault"].into_iter().filter(is_blue).collect();
    assert_eq!(blue, ["handle_fault"].into());
}

#[test]
fn the_title_says_what_was_recorded_and_stacks_can_be_reversed() {
    let sandbox = sandbox!();
    record_faults(&sandbox);
    let [host, date] =
        ["uname -n", "date +%F"].map(|line| sandbox.run(line).stdout.trim().to_owned());
    let picture = sandbox.run("recorder export --format svg").succeeds().stdout;
    assert!(
        picture.contains(">faults -t 1 100 300 on ")
            && picture.contains(&host[..host.len().min(12)])
            && picture.contains(&format!(", {date} "))
    );
    let picture =
        sandbox.run("recorder export --format svg --title '<b>' --reverse").succeeds().stdout;
    let height = |name: &str| {
        let frame = picture.split_once(&format!("<title>{name} (")).unwrap().1;
        frame.split_once(" y=\"").unwrap().1.split_once('"').unwrap().0.parse::<u32>().unwrap()
    };
    assert!(picture.contains(">&lt;b&gt;</text>") && height("touch_other") < height("faults"));
    sandbox
        .run("recorder export --format folded --reverse")
        .exits_with(1)
        .says(&["for flame graphs"]);
}
