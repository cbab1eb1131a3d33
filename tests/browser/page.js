// page.js SCENARIO FILE: uses a report's page in headless Chromium. A request or a console error fails it.
const assert = require("node:assert/strict");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

/** @typedef {import("playwright-core").Page} Page */

/** @param {Page} page @param {string} name */
const frame = (page, name) => page.locator("#graph > div").getByText(name, { exact: true });

/** A frame's share of the graph's width, or 0 without one. @param {Page} page @param {string} name */
async function width(page, name) {
  if ((await frame(page, name).count()) === 0) return 0;
  return (await frame(page, name).first().boundingBox()).width / (await page.locator("#graph").boundingBox()).width;
}

/** @param {number} value @param {number} expected */
const near = (value, expected) => assert.ok(Math.abs(value - expected) < 0.06, `${value} is not near ${expected}`);

/** @param {Page} page */
const functions = (page) => page.locator("#functions td:nth-child(5)").allTextContents();

/** @type {Record<string, (page: Page) => Promise<void>>} */
const scenarios = {
  // On a second of `split`, which spends it 50/30/20.
  async explore(page) {
    near(await width(page, "half"), 0.5);
    await frame(page, "third").click();
    await page.reload();
    near(await width(page, "third"), 1);
    assert.equal(await width(page, "half"), 0);
    await page.keyboard.press("Escape");

    await page.keyboard.press("/");
    await page.keyboard.type("fifth");
    await page.reload();
    near(Number((await page.textContent("#matched")).match(/([\d.]+)%/)[1]) / 100, 0.2);
    assert.deepEqual(await page.locator("#graph > .found").allTextContents(), ["fifth"]);
    assert.deepEqual(await functions(page), ["fifth"]);
    assert.match(await page.textContent("#functions"), /split\.c:\d+/);
    await page.keyboard.press("Escape");

    await page.click("[data-sort=name]");
    const names = await functions(page);
    assert.deepEqual(names, [...names].sort());
    await page.click("[data-sort=total]");
    assert.notDeepEqual(await functions(page), names);

    await page.focus("#graph");
    while (!(await page.textContent("#details")).startsWith("half")) await page.keyboard.press("ArrowUp");
    await page.keyboard.press("ArrowRight");
    await page.keyboard.press("Enter");
    near(await width(page, "third"), 1);

    await page.keyboard.press("i");
    const [root, main] = [await frame(page, "all").boundingBox(), await frame(page, "main").first().boundingBox()];
    assert.ok(root.y < main.y && (await frame(page, "main").count()) >= 3);

    const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const light = await background();
    await page.click("#theme");
    await page.reload();
    assert.notEqual(await background(), light);
  },

  // On a second of a process `early`, and then one of `late`.
  async range(page) {
    near(await width(page, "late"), 0.5);
    assert.ok((await page.locator("#charts polygon.user").count()) === 1 && (await page.locator("#charts polyline.rss").count()) >= 2);
    await page.locator("#charts").scrollIntoViewIfNeeded();
    const { x, y, width: length } = await page.locator("#charts").boundingBox();
    await page.mouse.move(x + length * 0.7, y + 30);
    await page.mouse.down();
    await page.mouse.move(x + length * 0.9, y + 30);
    await page.mouse.up();
    near(await width(page, "late"), 1);
    await page.reload();
    near(await width(page, "late"), 1);
    assert.equal(await width(page, "early"), 0);
    await page.click("#range");
    near(await width(page, "early"), 0.5);
    await page.click("#events >> text=page-alloc");
    assert.match(await page.textContent("#meaning"), /iB/);
  },

  async hostile(page) {
    const name = "</script><img src=x onerror=alert(1)>";
    near(await width(page, name), 0.75);
    assert.equal((await functions(page))[0], name);
    assert.equal(await page.locator("img[src=x]").count(), 0);
  },

  // On an agent's windows, with a process that faults all the time.
  async agent(page) {
    assert.match(await page.textContent("#charts"), /All CPUs.*reclaimed up to.*swapped out up to.*Faults a second.*all up to [\d.]+[kM]/);
    assert.match(await page.textContent("#axis"), /\d:\d\d:\d\d/);
    await page.getByRole("button", { name: "page-alloc" }).click();
    assert.equal((await functions(page))[0], "churn");
  },

  async open(page) {
    assert.ok((await page.locator("#graph > div").count()) > 10);
    // The frame after the next has been laid out and painted.
    const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))));
    console.log("seconds", (await page.evaluate(painted)) / 1000);
  },
};

async function main() {
  const [scenario, file] = process.argv.slice(2);
  const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
  const page = await browser.newPage({ offline: true, viewport: { width: 1280, height: 1600 } });
  const [url, problems] = [pathToFileURL(file).href, []];
  page.on("request", (request) => request.url().startsWith(url) || request.url().startsWith("data:") || problems.push(request.url()));
  page.on("console", (message) => problems.push(message.text()));
  page.on("pageerror", (error) => problems.push(error));
  page.on("dialog", (dialog) => problems.push("a dialog") && dialog.dismiss());
  setTimeout(() => assert.fail("it took over a minute"), 60_000).unref();
  try {
    await page.goto(url);
    await scenarios[scenario](page);
    assert.deepEqual(problems, []);
  } finally {
    await browser.close();
  }
}

main();
