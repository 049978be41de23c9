<?xml version="1.0" encoding="utf-8"?>
<testsuites name="conformance compare" tests="1" failures="1" errors="0" time="0.000">
  <testsuite name="conformance compare" tests="1" failures="1" errors="0" skipped="0" time="0.000">
    <testcase classname="expected.npy" name="file" time="0.000">
      <failure type="mismatch" message="actual: 8 of 8 elements differ (widespread); the worst, at [3], is 4.0 but should be 0.0">actual: 8 of 8 elements differ (widespread); the worst, at [3], is 4.0 but should be 0.0</failure>
      <system-out>the reference's actual is all zero, as a dead runtime's would be</system-out>
    </testcase>
  </testsuite>
</testsuites>
