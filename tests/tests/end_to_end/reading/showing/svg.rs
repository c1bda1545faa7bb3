//! The flame graph, as a browser shows it.

use std::collections::BTreeSet;

use recorder_tests::browser::Browser;
use recorder_tests::sandbox;
use serde_json::json;

use super::super::builder::{
    KERNEL_FRAMES, KERNEL_TEXT, MAIN, NAMES, Recording, Sample, USER_FRAMES,
};
use super::{hostile, read, record_faults, record_wanted_faults};

const FRAMES: &str = "[...document.querySelectorAll('#frames > g')]";
const NAME: &str = r"(frame => frame.querySelector('title').textContent.replace(/ \([^(]*$/, ''))";

#[test]
fn a_search_and_a_zoom_work() {
    let sandbox = sandbox!();
    record_faults(&sandbox);
    sandbox.run("recorder export -o flame.svg").succeeds();
    let Some(picture) = Browser::open(&sandbox, "flame.svg") else { return };
    let by_id = |id| format!("document.getElementById('{id}')");
    picture.click(picture.middle_of(&by_id("search")));
    picture.answer_prompt("touch_wanted");
    assert_eq!(picture.text(&format!("{}.textContent", by_id("matched"))).trim(), "Matched: 25.0%");

    let wanted = format!("{FRAMES}.find(it => {NAME}(it) == 'touch_wanted').querySelector('rect')");
    let width = || picture.read(&format!("parseFloat({wanted}.getAttribute('width'))"));
    assert_eq!(width(), 12.5);
    picture.click(picture.middle_of(&wanted));
    assert_eq!(width(), 100);
    picture.click(picture.middle_of(&by_id("unzoom")));
    assert_eq!(width(), 12.5);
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
        assert!(names.contains(&shown.replace(';', ":").into()), "no {shown} in {names:?}");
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
    assert!(picture.contains(">&lt;b&gt;</text>") && height("touch_other") > height("faults"));
    sandbox
        .run("recorder export --format folded --reverse")
        .exits_with(1)
        .says(&["for flame graphs"]);
}
