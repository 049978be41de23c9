<?xml version="1.0" encoding="utf-8"?>
<testsuites name="conformance run" tests="4" failures="0" errors="0" skipped="1">
  <testsuite name="conformance run" tests="4" failures="0" errors="0" skipped="1">
    <testcase classname="conv_2x1 height=5 (legacy)" name="node-wasm" />
    <testcase classname="conv_2x1 height=5 (legacy)" name="tfjs-webgl" />
    <testcase classname="conv_2x1 height=6 (legacy)" name="node-wasm">
      <skipped type="mismatch" message="expected mismatch: The wasm Conv2D gives zeros when SAME padding adds a row to a 2x1 filter with a stride of 5.">expected mismatch: The wasm Conv2D gives zeros when SAME padding adds a row to a 2x1 filter with a stride of 5.</skipped>
    </testcase>
    <testcase classname="conv_2x1 height=6 (legacy)" name="tfjs-webgl" />
  </testsuite>
</testsuites>
