-- Slides that gave no tiles, and why.
SELECT cohort, slide_id, status, reason
FROM slides
WHERE reason IS NOT NULL
ORDER BY cohort, slide_id
