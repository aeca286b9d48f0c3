-- Defines find_rule from patterns. It must agree with the rule matching in package slots.
--
-- Returns the tag that the first matching rule captures, the index of that rule, the client name, and the offset
-- after its stable prefix, if any. If is_stored is true, key must be that tag in braces followed by the client
-- name.
local function match_rule(key, is_stored)
  local given
  if is_stored then
    given = string.byte(key) == 123 and string.match(key, '^{([^{}]+)}')
    if not given then return end
    key = string.sub(key, #given + 3)
  end
  for i = 1, #patterns do
    local tag, after = string.match(key, patterns[i])
    if tag then
      if given and given ~= tag then return end
      return tag, i, key, after
    end
  end
end
find_rule = match_rule
