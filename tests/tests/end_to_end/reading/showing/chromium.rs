//! Runs JavaScript in a page.

use std::fs;

use recorder_tests::sandbox::Sandbox;
use serde_json::Value;

const CHROMIUM: &str = "chromium --headless --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync \
    --host-resolver-rules='MAP * ~NOTFOUND' --user-data-dir=chromium --allow-file-access-from-files";

/// Returns what the body of a function gives, once `page` has loaded.
pub fn evaluate(sandbox: &Sandbox, page: &str, body: &str) -> Value {
    let page = format!(
        r#"{page}<pre id=result></pre><script>
        onload = () => {{
            let value;
            try {{ value = (() => {{ {body} }})(); }} catch (error) {{ value = String(error); }}
            result.textContent = [...new TextEncoder().encode(JSON.stringify(value))].join();
        }};
        </script>"#
    );
    fs::write(sandbox.path("page.html"), page).unwrap();
    // The tests run as root, for whom Chromium has no sandbox.
    let dom = sandbox
        .run(&format!("{CHROMIUM} --no-sandbox --window-size=1200,900 --dump-dom page.html"))
        .succeeds()
        .stdout;
    let result = dom.split_once("<pre id=\"result\">").unwrap().1.split_once('<').unwrap().0;
    let bytes: Vec<u8> = result.split(',').map(|byte| byte.parse().expect(&dom)).collect();
    serde_json::from_slice(&bytes).unwrap()
}
