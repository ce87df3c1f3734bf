//! The throughput table as an SVG chart: dripgate's lead over the baseline, a bar for each row.

use crate::contenders::BASELINE;
use crate::race::cores;
use crate::throughput::Row;

const COLOURS: [&str; 2] = ["#1f6fb2", "#9cc3e6"];
const WIDTH: f64 = 760.0;
const LEFT: f64 = 110.0;
const TOP: f64 = 62.0;
const BAR_HEIGHT: f64 = 12.0;
const GAP: f64 = 6.0;
/// A larger lead would flatten the others, so its bar is cut short.
const LARGEST_SHOWN: u8 = 4;

fn x_of(lead: f64) -> f64 {
    LEFT + (lead / f64::from(LARGEST_SHOWN)).min(1.0) * (WIDTH - LEFT - 80.0)
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{words}</text>"#)
}

fn bar(x: f64, y: f64, width: f64, colour: &str) -> String {
    let height = BAR_HEIGHT - 1.0;
    format!(r#"<rect x="{x:.0}" y="{y:.0}" width="{width:.0}" height="{height}" fill="{colour}"/>"#)
}

pub fn draw(rows: &[Row]) -> String {
    let rows: Vec<_> = rows.iter().filter(|row| [1, cores()].contains(&row.threads)).collect();
    let (mut bars, mut y) = (Vec::new(), TOP);
    for rows in rows.chunk_by(|one, next| one.workload == next.workload) {
        let middle = y + BAR_HEIGHT * rows.len() as f64 / 2.0;
        bars.push(text(LEFT - 8.0, middle + 4.0, "end", rows[0].workload));
        for row in rows {
            let cut = if row.lead > LARGEST_SHOWN.into() { "… " } else { "" };
            bars.push(bar(LEFT, y, x_of(row.lead) - LEFT, COLOURS[usize::from(row.threads > 1)]));
            let label = format!("{cut}{:.2}", row.lead);
            bars.push(text(x_of(row.lead.max(1.0)) + 4.0, y + 10.0, "start", &label));
            y += BAR_HEIGHT;
        }
        y += GAP;
    }

    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{:.0}" font-family="sans-serif" font-size="11">"#,
            y + 26.0
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(
            LEFT,
            20.0,
            "start",
            &format!("dripgate's checks per second, as a multiple of {BASELINE}"),
        ),
    ];
    let threads = ["1 thread".into(), format!("{} threads", cores())];
    for ((threads, colour), x) in threads.iter().zip(COLOURS).zip([LEFT, LEFT + 110.0]) {
        parts.extend([bar(x, 32.0, 20.0, colour), text(x + 26.0, 42.0, "start", threads)]);
    }
    parts.extend(bars);
    parts.extend(
        (0..=LARGEST_SHOWN).map(|it| text(x_of(it.into()), y + 14.0, "middle", &format!("{it}×"))),
    );
    parts.push(format!(r##"<path d="M{:.0} {}V{y:.0}" stroke="#d1342f"/>"##, x_of(1.0), TOP - 6.0));
    parts.push("</svg>\n".into());
    parts.join("\n")
}
