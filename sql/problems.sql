-- All that the checks found, once each.
SELECT DISTINCT check_name, cohort, subject, message
FROM problems
ORDER BY ALL
