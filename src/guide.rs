// The pages of `docs/`, as rustdoc shows them. They are plain Markdown whose links name files, so each
// is followed by its pictures and by a script that points those links at rustdoc's pages.
#![doc = include_str!("../docs/README.md")]
#![doc = concat!("\n<script data-guide=\"./\">", include_str!("guide/links.js"), "</script>")]
#![allow(rustdoc::invalid_html_tags, reason = "it takes the text inside a script for HTML")]

macro_rules! pages {
    ($($module:ident: $page:literal $(+ $picture:literal)*,)*) => {$(
        #[doc = include_str!(concat!("../docs/", $page))]
        $(#[doc = concat!(
            "\n<script type=\"image/svg+xml\" id=\"", $picture, "\">",
            include_str!(concat!("../docs/", $picture)),
            "</script>"
        )])*
        #[doc = concat!("\n<script data-guide=\"../\">", include_str!("guide/links.js"), "</script>")]
        pub mod $module {}
    )*};
}

pages! {
    algorithms: "algorithms.md" + "algorithms.svg",
    clients: "clients.md",
    comparison: "comparison.md",
    costs: "costs.md",
    design: "design.md" + "slot.svg" + "insert.svg" + "growth.svg",
    example_server: "example-server.md",
    fleet: "fleet.md",
    http: "http.md" + "layer.svg",
    http_keys: "http-keys.md",
    http_responses: "http-responses.md",
    in_flight_and_blocks: "in-flight-and-blocks.md",
    memory: "memory.md",
    monitoring: "monitoring.md",
    performance: "performance.md" + "performance.svg",
    plans: "plans.md",
    policy_text: "policy-text.md",
    redis_format: "redis-format.md",
    replay: "replay.md",
    saved_format: "saved-format.md",
    saving: "saving.md",
    shared: "shared.md",
    shared_format: "shared-format.md",
    streams: "streams.md",
    tier_files: "tier-files.md",
    tutorial: "tutorial.md",
    waiting: "waiting.md",
}
