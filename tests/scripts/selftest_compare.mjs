// Prints the self-test's status for each packed output in a directory's selftest.json.

import { readFileSync } from "node:fs";

import { checkOutput } from "../../selftest/module/compare.mjs";

const data = new Uint8Array(readFileSync(`${process.argv[2]}/selftest.bin`)).buffer;
const reviveArray = (_, x) => (x?.view ? new globalThis[x.view](data, x.offset, x.count) : x);
const { cases } = JSON.parse(readFileSync(`${process.argv[2]}/selftest.json`, "utf8"), reviveArray);
const getStatus = ({ due: expected, found: actual }) => {
  try {
    return checkOutput(expected, actual, "device") ? "unjudged" : "pass";
  } catch (error) {
    if (!error.status) throw error;
    return error.status;
  }
};
console.log(JSON.stringify(cases.map(getStatus)));
