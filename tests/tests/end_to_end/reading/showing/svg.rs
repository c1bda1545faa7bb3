//! The flame graph, as a browser shows it.

use std::collections::BTreeSet;
use std::fs;

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::{Value, json};

use super::super::builder::{
    KERNEL_FRAMES, KERNEL_TEXT, MAIN, NAMES, Recording, Sample, USER_FRAMES,
};
use super::super::has_tools;
use super::{hostile, read, record_faults, record_wanted_faults};

const CHROMIUM: &str = "chromium --headless --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync \
    --host-resolver-rules='MAP * ~NOTFOUND' --user-data-dir=chromium --allow-file-access-from-files";

/// Loads `flame.svg`, and returns what the body of a JavaScript function makes of it.
fn in_chromium(sandbox: &Sandbox, body: &str) -> Value {
    let page = format!(
        r#"<pre id=result></pre><iframe id=picture src=flame.svg width=1200 height=600></iframe><script>
        onload = () => {{
            const view = picture.contentWindow, svg = view.document;
            const frames = [...svg.querySelectorAll('#frames > g')];
            const name = frame => frame.querySelector('title').textContent.replace(/ \([^(]*$/, '');
            const box = wanted => frames.find(frame => name(frame) == wanted).querySelector('rect');
            const send = (type, target) => target.dispatchEvent(new view.MouseEvent(type, {{ bubbles: true }}));
            let value;
            try {{ value = (() => {{ {body} }})(); }} catch (error) {{ value = String(error); }}
            result.textContent = [...new TextEncoder().encode(JSON.stringify(value))].join();
        }};
        </script>"#
    );
    fs::write(sandbox.path("page.html"), page).unwrap();
    // The tests run as root, for whom Chromium has no sandbox.
    let dom =
        sandbox.run(&format!("{CHROMIUM} --no-sandbox --dump-dom page.html")).succeeds().stdout;
    let result = dom.split_once("<pre id=\"result\">").unwrap().1.split_once('<').unwrap().0;
    let bytes: Vec<u8> = result.split(',').map(|byte| byte.parse().expect(&dom)).collect();
    serde_json::from_slice(&bytes).unwrap()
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
