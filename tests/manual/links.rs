//! The manual's links lead somewhere, both in the repository and in rustdoc.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn pages_in(folder: &str) -> impl Iterator<Item = PathBuf> {
    let files = Path::new(ROOT).join(folder).read_dir().unwrap().map(|file| file.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "md"))
}

/// The lines outside code blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

fn local_links(page: &Path) -> Vec<String> {
    let prose = prose(page);
    let targets = prose.split("](").skip(1).filter_map(|rest| rest.split(')').next());
    targets.filter(|target| !target.contains("://")).map(String::from).collect()
}

fn has_section(page: &Path, section: &str) -> bool {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    prose(page).lines().any(|line| line.starts_with('#') && anchor(line) == section)
}

#[test]
fn every_link_names_a_file_and_a_section_that_exist() {
    let mut broken = Vec::new();
    for page in pages_in("").chain(pages_in("docs")) {
        for link in local_links(&page) {
            let (file, section) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !section.is_empty() && !has_section(&target, section) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "broken links: {broken:#?}");
}

#[test]
fn every_page_is_in_the_index_and_in_rustdoc_with_its_pictures() {
    let guide = include_str!("../../src/guide.rs");
    let index = local_links(&Path::new(ROOT).join("docs/README.md"));
    for page in pages_in("docs").filter(|page| !page.ends_with("README.md")) {
        let name = page.file_stem().unwrap().to_str().unwrap();
        assert!(index.contains(&format!("{name}.md")), "docs/README.md should link to {name}.md");

        let pictures = local_links(&page).into_iter().filter(|link| link.ends_with(".svg"));
        let pictures: String = pictures.map(|picture| format!(" + {picture:?}")).collect();
        let entry = format!("{}: \"{name}.md\"{pictures},", name.replace('-', "_"));
        assert!(guide.contains(&entry), "src/guide.rs should list `{entry}`");
    }
}
