package slots

// GlobWildcards are the characters that end the literal prefix of a pattern of KEYS, SCAN or PSUBSCRIBE.
const GlobWildcards = `*?[\`
