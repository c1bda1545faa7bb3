//! The flame graph, as a browser shows it.

use std::collections::BTreeSet;

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::{Value, json};

use super::super::builder::{
    KERNEL_FRAMES, KERNEL_TEXT, MAIN, NAMES, Recording, Sample, USER_FRAMES,
};
use super::super::has_tools;
use super::{chromium, hostile, read, record_faults, record_wanted_faults};

/// Loads `flame.svg`, and returns what the body of a JavaScript function makes of it.
fn in_chromium(sandbox: &Sandbox, body: &str) -> Value {
    let helpers = r"const view = picture.contentWindow, svg = view.document;
        const frames = [...svg.querySelectorAll('#frames > g')];
        const name = frame => frame.querySelector('title').textContent.replace(/ \([^(]*$/, '');
        const box = wanted => frames.find(frame => name(frame) == wanted).querySelector('rect');
        const send = (type, target) => target.dispatchEvent(new view.MouseEvent(type, { bubbles: true }));";
    let page = "<iframe id=picture src=flame.svg width=1200 height=600></iframe>";
    chromium::evaluate(sandbox, page, &format!("{helpers}{body}"))
}

#[test]
fn a_search_and_a_zoom_work() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["chromium"]) {
        return;
    }
    record_faults(&sandbox);
    sandbox.run("recorder export -o flame.svg").succeeds();
    let seen = in_chromium(
        &sandbox,
        "view.prompt = () => 'touch_wanted';
        send('click', svg.getElementById('search'));
        const matched = svg.getElementById('matched').textContent.trim();
        const width = () => parseFloat(box('touch_wanted').getAttribute('width'));
        const widths = [width()];
        for (const target of [box('touch_wanted'), svg.getElementById('unzoom')]) {
            send('click', target);
            widths.push(width());
        }
        return { matched, widths };",
    );
    assert_eq!(seen, json!({ "matched": "Matched: 25.0%", "widths": [12.5, 100, 12.5] }));
}

#[test]
fn hostile_names_run_no_script() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["chromium"]) {
        return;
    }
    hostile::save_recording(&sandbox);
    sandbox
        .run(r#"recorder export -o flame.svg --filter 'sym != "<script>top.ran=2</script>"'"#)
        .succeeds();
    let seen = in_chromium(
        &sandbox,
        "frames.forEach(frame => ['mouseover', 'click'].forEach(type => send(type, frame.querySelector('rect'))));
        return { ran: 'ran' in window, scripts: svg.querySelectorAll('script').length, names: frames.map(name) };",
    );
    assert_eq!((&seen["ran"], &seen["scripts"]), (&json!(false), &json!(1)), "{seen}");
    let names = seen["names"].as_array().unwrap();
    // Besides them there are `all`, the command and `main`.
    assert_eq!(names.len(), hostile::NAMES.len() + 3, "{seen}");
    for (_, shown) in hostile::NAMES {
        assert!(names.contains(&shown.replace(';', ":").into()), "no {shown} in {seen}");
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
