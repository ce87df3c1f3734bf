// Makes a manual page's links and pictures, which name files in `docs/`, work in rustdoc.
{
    const page = document.currentScript.closest(".docblock");
    const guide = document.currentScript.dataset.guide;
    for (const link of page.querySelectorAll("a[href]")) {
        const target = link.getAttribute("href");
        const [, name, section = ""] = target.match(/^([\w-]+)\.md(#.*)?$/) ?? [];
        if (name) {
            const module = name === "README" ? "" : `${name.replaceAll("-", "_")}/`;
            link.href = `${guide}${module}index.html${section}`;
        } else if (target.startsWith("../")) {
            // Rustdoc has no page for the repository's other files, so say where they are.
            const path = target.slice("../".length);
            link.replaceWith(...link.childNodes, link.textContent === path ? "" : ` (${path})`);
        }
    }
    for (const picture of page.querySelectorAll("img")) {
        const svg = document.getElementById(picture.getAttribute("src"));
        if (svg) picture.src = `data:image/svg+xml,${encodeURIComponent(svg.textContent)}`;
    }
}
