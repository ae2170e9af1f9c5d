// Uses the page with a mouse, a finger and the keyboard. It takes its address and Chromium's path.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { chromium } from "playwright-core";

const [address, executablePath] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });

async function opened(options) {
  const page = await browser.newPage(options);
  page.setDefaultTimeout(120_000);
  page.on("pageerror", (error) => assert.fail(error));
  await page.goto(address);
  await page.getByText("of the test digits").waitFor();
  return page;
}

/** Points on the screen, from pairs of shares of the pad's width and height. */
async function onPad(page, shares) {
  const { x, y, width, height } = await page.locator("#pad").boundingBox();
  return shares.map(([across, down]) => ({ x: x + across * width, y: y + down * height }));
}

const turns = Array.from({ length: 25 }, (_, at) => (at * Math.PI) / 12);
const ZERO = turns.map((turn) => [0.5 + 0.2 * Math.sin(turn), 0.5 - 0.35 * Math.cos(turn)]);

async function byTouch() {
  const page = await opened({ viewport: { width: 340, height: 720 }, hasTouch: true, isMobile: true });
  const input = await page.context().newCDPSession(page);
  for (const [at, point] of (await onPad(page, ZERO)).entries()) {
    await input.send("Input.dispatchTouchEvent", { type: at === 0 ? "touchStart" : "touchMove", touchPoints: [point] });
  }
  // A finger that leaves at speed starts a fling, and Chromium then takes the next tap only to stop that.
  await page.waitForTimeout(500);
  await input.send("Input.dispatchTouchEvent", { type: "touchEnd", touchPoints: [] });
  await page.getByText("reads this as 0").waitFor();
  await page.getByRole("button", { name: "0" }).tap();
  await page.getByText("learnt from 1 of").waitFor();
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= 340), "it scrolls sideways");
  await page.screenshot({ path: "narrow.png", fullPage: true });
}

async function byMouseAndKeyboard() {
  const page = await opened({ viewport: { width: 1200, height: 800 } });
  for (const [at, { x, y }] of (await onPad(page, ZERO)).entries()) {
    await page.mouse.move(x, y);
    if (at === 0) await page.mouse.down();
  }
  await page.mouse.up();
  await page.getByText("reads this as 0").waitFor();

  // The page sends each drawing to its worker, and the test wants the last one.
  await page.evaluate(() => {
    const post = Worker.prototype.postMessage;
    Worker.prototype.postMessage = function (message) {
      globalThis.lastDrawing = message.pixels ?? globalThis.lastDrawing;
      post.call(this, message);
    };
  });
  const press = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  await press("Tab", "Enter", "Shift+Tab", "Space", ...Array(7).fill("ArrowDown"), "Space");
  await page.getByText(/reads this as [^07]/).waitFor();
  await press(...Array(9).fill("Tab"), "Enter");
  await page.getByText("reads this as 7").waitFor();
  await page.screenshot({ path: "wide.png", fullPage: true });
  writeFileSync("stroke.json", JSON.stringify(await page.evaluate(() => [...globalThis.lastDrawing])));

  const download = page.waitForEvent("download");
  await press("Tab", "Tab", "Tab", "Enter");
  await (await download).saveAs("downloaded.onnx");
}

try {
  await byTouch();
  await byMouseAndKeyboard();
} finally {
  await browser.close();
}
