"""Print the path of Playwright's own Chromium, whether or not it is downloaded."""

from playwright.sync_api import sync_playwright

if __name__ == "__main__":
    with sync_playwright() as playwright:
        print(playwright.chromium.executable_path)
